// The call at a glance: its figures, and what went wrong.

function showHeader(turns) {
  const silence = call.longestSilence;

  function showTitle() {
    document.title = `${call.name} · turnlog`;
    $("name").textContent = call.name;
    const began = call.startedAt && new Date(call.startedAt * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "long" });
    const ending = call.ending ? `ended: ${call.ending.reason}` : "not ended";
    $("subtitle").textContent = [call.models.join(" → "), began, ending, ...call.metadata].filter(Boolean).join(" · ");
  }

  function toSilence() {
    turns.sortBy("Silence");
    cursor.toTime(silence.start);
    turns.mark(call.turns.find((turn) => silence.turns.includes(turn.id)));
  }

  function showFigures() {
    const toWorst = (column) => call.turns.length && (() => turns.choose(turns.sortBy(column)));
    const firstDrop = events.find((event) => event.type === "connection.dropped" && JSON.parse(event.fields).reason !== "rollover");
    const offline = call.outages.reduce((sum, seconds) => sum + seconds, 0);
    const priced = typeof call.cost !== "string";
    const figures = [
      ["Length", call.timed ? duration(call.seconds) : "No timings"],
      ["Turns", count(call.turns.length)],
      call.timed && ["Longest silence", duration(silence?.seconds), silence && toSilence],
      call.timed && ["Median wait", duration(call.medianWait), toWorst("Wait")],
      ["Outages", `${call.outages.length}${call.timed && call.outages.length ? ` (${duration(offline)})` : ""}`, firstDrop && (() => cursor.toIndex(firstDrop.index))],
      ["Tokens in / out", tokens(call.usage), toWorst("In / out"), itemised(call.usage)],
      ["Cost", priced ? money(call.cost) : "unknown", toWorst("Cost"), priced ? unpriced(call.cost) : call.cost],
    ];
    for (const [name, value, action, detail] of figures.filter(Boolean)) {
      const shown = element("dd", "", action ? button("", action, value) : value);
      $("figures").append(titled(element("div", "", element("dt", "", name), shown), detail));
    }
  }

  function showSilence() {
    const [MOST_STAGES, LEAST_SHARE] = [4, 0.1];
    const hued = (node, stage) => (Object.assign(node.dataset, { status: stage.kind }), node);
    const shares = new Map();
    for (const stage of silence.stages) {
      shares.set(stage.waited_on, { ...stage, seconds: stage.seconds + (shares.get(stage.waited_on)?.seconds ?? 0) });
      const part = hued(element("i", ""), stage);
      part.style.flexGrow = (100 * stage.seconds) / silence.seconds;
      $("silence-bar").append(part);
    }
    const longest = [...shares.values()].sort((a, b) => b.seconds - a.seconds).slice(0, MOST_STAGES);
    for (const stage of longest.filter((stage, n) => !n || stage.seconds >= LEAST_SHARE * silence.seconds)) {
      $("silence-stages").append(hued(element("span", "", element("b", "", duration(stage.seconds)), ` waiting for ${stage.waited_on}`), stage));
    }
    $("silence-headline").append(element("b", severity(silence.seconds), `${duration(silence.seconds)} of silence`), ` from ${clock(silence.start)}, ${silence.ending}`);
    $("silence").onclick = toSilence;
    $("silence").hidden = false;
  }

  function showVerdict() {
    const error = call.ending?.error;
    const connected = !events.length || !call.timed || events.some((event) => event.type === "connection.opened");
    if (error || !connected) {
      $("failure").append(element("b", "", connected ? "The call failed" : "The call never connected"), error ? `: ${error}` : "");
      $("failure").hidden = false;
    }
    if (silence && severity(silence.seconds) !== "plain") showSilence();
    for (const { what, seq, count: times } of call.troubles) {
      $("troubles").append(button("badge bad", () => cursor.toSeq(seq), what, times > 1 && ` × ${count(times)}`));
    }
    $("verdict").hidden = $("failure").hidden && $("silence").hidden && !call.troubles.length;
  }

  showTitle();
  showFigures();
  showVerdict();
}
