// Bars are placed in percent of the call, so zooming only changes the width of their track.

function showTimeline() {
  const [viewport, tracks] = [$("viewport"), $("tracks")];
  const [ROW_PX, FIRST_VIEW_SECONDS, MAX_PX_PER_SECOND] = [22, Math.max(20, viewport.clientWidth / (call.timed ? 12 : 8)), 2000];
  const ALWAYS_SHOWN = ["User", "Model", "Connection"];
  const ends = call.lanes.flatMap((lane) => lane.bars.map((bar) => bar.end));
  const span = 1.005 * ends.reduce((a, b) => Math.max(a, b), Math.max(call.seconds, call.clips.at(-1)?.[1] ?? 0, 0.1));
  const percent = (seconds) => `${(100 * seconds) / span}%`;
  const pxPerSecond = () => (viewport.clientWidth * zoom) / span;
  let zoom = 1;

  const lanes = call.lanes.filter((lane) => lane.bars.length || ALWAYS_SHOWN.includes(lane.name)).map((lane) => {
    const [name, track] = [element("div", "lane-name", lane.name), element("div", "lane")];
    name.dataset.lane = track.dataset.lane = lane.name;
    name.style.height = track.style.height = `${lane.rows * ROW_PX + 7}px`;
    $("lane-names").append(name);
    tracks.append(track);
    return { track, bars: lane.bars, lane: lane.name };
  });

  /** A bar of no length, such as a typed message, has its label beside it, as far as the next bar. */
  function barNode(lane, bar, next, scale) {
    const { start, end, label, id, detail, status = "", row = 0 } = bar;
    const seconds = end > start ? end - start : Math.max(0, (next?.start ?? span) - start);
    const took = call.timed && end > start && duration(end - start);
    const remark = !["plain", "good"].includes(tone(status)) && status !== "down" && status;
    const leadsWithTime = lane === "Silence" || status === "down";
    const text = (leadsWithTime ? [took, label, remark] : [label, remark, took]).filter(Boolean).join(" · ");
    const node = element("div", `bar ${tone(status)}`, seconds * scale > 26 && text);
    node.classList.toggle("instant", end === start);
    node.dataset.status = status;
    Object.assign(node.style, { left: percent(start), width: percent(seconds), top: `${row * ROW_PX + 4}px` });
    const facts = [clock(start, 3), took, detail?.includes(status) ? "" : status, detail, id].filter(Boolean).join(" · ");
    node.choose = (pointer) => {
      if (["Silence", "Obligations"].includes(lane) && end > start) seek(pointer);
      else cursor.toSeq(bar.seq, start);
      $("chosen").replaceChildren(element("b", "", label), " ", facts);
    };
    return titled(node, `${label}\n${facts}`);
  }

  // Only what is near the view is in the document, and only bars wide enough to read have text.
  let drawn = null;
  function draw() {
    const scale = pxPerSecond();
    const [left, width] = [viewport.scrollLeft / scale, viewport.clientWidth / scale];
    if (!scale || (drawn?.scale === scale && drawn.from <= left && left + width <= drawn.to)) return;
    const { from, to } = (drawn = { scale, from: left - width, to: left + 2 * width });
    for (const { track, bars, lane } of lanes) {
      const near = document.createDocumentFragment();
      bars.forEach((bar, n) => bar.end >= from && bar.start <= to && near.append(barNode(lane, bar, bars[n + 1], scale)));
      track.replaceChildren(near);
    }
    const steps = [0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600];
    const step = steps.find((seconds) => seconds * scale >= 70 && (call.timed || seconds >= 1)) ?? 600 * Math.ceil(70 / scale / 600);
    $("ruler").replaceChildren();
    for (let n = Math.max(0, Math.floor(from / step)); n * step < Math.min(to, span); n++) {
      const tick = element("span", "tick", clock(n * step, step < 1 ? 2 : 0));
      tick.style.left = percent(n * step);
      $("ruler").append(tick);
    }
  }

  /** The time under `x`, in pixels from the viewport's left edge, stays where it is. */
  function setZoom(wanted, x = cursor.time * pxPerSecond() - viewport.scrollLeft) {
    const time = (viewport.scrollLeft + x) / pxPerSecond();
    const widest = Math.min(MAX_PX_PER_SECOND * span, 1e7); // browsers cap an element's width
    zoom = Math.max(1, Math.min(wanted, widest / viewport.clientWidth));
    tracks.style.width = `${100 * zoom}%`;
    viewport.scrollLeft = time * pxPerSecond() - x;
    draw();
  }

  const offset = (pointer) => pointer.clientX - viewport.getBoundingClientRect().left;
  const seek = (pointer) => cursor.toTime(Math.max(0, Math.min(span, (viewport.scrollLeft + offset(pointer)) / pxPerSecond())));
  tracks.onpointerdown = (pointer) => {
    if (pointer.button) return;
    if (pointer.target.choose) return;
    tracks.setPointerCapture(pointer.pointerId);
    seek(pointer);
  };
  tracks.onclick = (pointer) => pointer.target.choose?.(pointer);
  tracks.onpointermove = (pointer) => tracks.hasPointerCapture(pointer.pointerId) && seek(pointer);
  viewport.addEventListener("wheel", (wheel) => {
    if (!wheel.ctrlKey && !wheel.metaKey) return;
    wheel.preventDefault();
    setZoom(zoom * Math.exp(-wheel.deltaY / 200), offset(wheel));
  }, { passive: false });
  viewport.onscroll = draw;
  new ResizeObserver(draw).observe(viewport);
  $("zoom-in").onclick = () => setZoom(zoom * 2);
  $("zoom-out").onclick = () => setZoom(zoom / 2);
  $("fit").onclick = () => setZoom(1);

  let shownTime = 0;
  const inView = (time) => Math.abs(time * pxPerSecond() - viewport.scrollLeft - viewport.clientWidth / 2) <= viewport.clientWidth / 2 + 1;
  cursor.addEventListener("move", () => {
    $("playhead").style.left = percent(cursor.time);
    const follows = cursor.byUser || inView(shownTime);
    shownTime = cursor.time;
    if (follows && !inView(shownTime)) viewport.scrollLeft = shownTime * pxPerSecond() - viewport.clientWidth / 3;
    draw();
  });
  cursor.addEventListener("seek", () => $("chosen").replaceChildren());
  setZoom(span / FIRST_VIEW_SECONDS);
}
