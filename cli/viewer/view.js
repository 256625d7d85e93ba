function showHeader() {
  document.title = `${call.name} · turnlog`;
  $("name").textContent = call.name;
  const began = call.startedAt && new Date(call.startedAt * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "long" });
  const ending = call.ending ? `ended: ${call.ending.error ?? call.ending.reason}` : "not ended";
  $("subtitle").textContent = $("subtitle").title = [call.model, began, ending].filter(Boolean).join(" · ");
  $("subtitle").classList.toggle("problem", Boolean(call.ending?.error));

  const offline = call.outages.reduce((sum, seconds) => sum + seconds, 0);
  const priced = typeof call.cost !== "string";
  const figures = [
    ["Length", duration(call.seconds)],
    ["Turns", count(call.turns.length)],
    ["Median wait", duration(call.medianWait)],
    ["Longest wait", duration(call.longestWait)],
    ["Reconnects", call.outages.length ? `${call.outages.length} (${duration(offline)})` : "0"],
    ["Tokens in / out", tokens(call.usage), itemised(call.usage)],
    ["Cost", priced ? money(call.cost) : "unknown", priced ? unpriced(call.cost) : call.cost],
  ];
  for (const [name, value, detail] of figures) {
    $("figures").append(titled(element("div", "", element("dt", "", name), element("dd", "", value)), detail));
  }
}

function showTransport() {
  const scrubber = $("scrubber");
  const step = (by) => cursor.toIndex((cursor.event?.index ?? 0) + by);
  scrubber.max = events.length - 1;
  scrubber.oninput = () => cursor.toIndex(scrubber.valueAsNumber);
  $("previous").onclick = () => step(-1);
  $("next").onclick = () => step(1);

  const places = new Map(events.filter((event) => event.trouble).map((event) => [Math.round((500 * event.index) / scrubber.max), event]));
  for (const [place, event] of places) {
    const mark = titled(element("i", ""), `${event.type} at ${clock(event.at)}`);
    mark.style.left = `${place / 5}%`;
    mark.onclick = () => cursor.toIndex(event.index);
    $("trouble").append(mark);
  }

  document.onkeydown = (key) => {
    if (key.target.matches("#search, select") || key.ctrlKey || key.metaKey || key.altKey) return;
    if (key.key === "ArrowLeft") step(-1);
    else if (key.key === "ArrowRight") step(1);
    else if (key.key === " " && !key.target.matches("button") && !$("play").hidden) $("play").click();
    else return;
    key.preventDefault();
  };
  cursor.addEventListener("move", () => {
    scrubber.value = cursor.event.index;
    $("position").value = `${clock(cursor.time, 2)} · event ${cursor.event.seq}`;
  });
}

/** `page.html#120` opens at record 120. */
function followAddress() {
  cursor.toSeq(/^#\d+$/.test(location.hash) ? Number(location.hash.slice(1)) : Infinity);
}

showHeader();
showTransport();
showTimeline();
showConversation();
showTurns();
showEvents();
offerPlayback();
window.onhashchange = followAddress;
followAddress();
