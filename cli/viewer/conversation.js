// History, open entries and obligations, as the projections had them at the cursor.

function showConversation() {
  const { history, pending, owed, tokens: totals } = call.state;
  const SPEAKERS = new Map([
    ["user", "User"], ["keys", "Keys"], ["assistant", "Model"], ["tool_result", "Result"],
    ["context", "System"], ["summary", "Summary"], ["control", "App"],
  ]);
  const box = $("conversation");
  const subjectOf = (entry) => entry.response_id ?? entry.turn_id ?? entry.subject_id;
  const problem = (error) => error && element("p", "problem", [error.code, error.message].filter(Boolean).join(": "));

  function partNode(part) {
    if (part.kind === "tool_call") return element("code", "", element("b", "", part.name), " ", part.arguments);
    if (part.kind === "rejected_call") return element("code", "", element("b", "", part.name), " not run", problem(part.error));
    return element("p", "aside", `${part.kind.replace("_", " ")}: ${part.text ?? ""}`);
  }

  function wordsNode(entry, { cut, transcript }) {
    const text = transcript?.text ?? entry.text;
    if (!text) return (entry.spoken || entry.audio_ms) && element("p", "aside", "no transcript");
    const heard = cut ? text.length - text.slice(cut.heard_text.length).trimStart().length : text.length;
    const unheard = heard < text.length && titled(element("del", "", text.slice(heard)), "Not heard (an estimate)");
    const words = element("p", "words", text.slice(0, heard), unheard);
    words.dir = "auto";
    return words;
  }

  function controlNodes({ control, text, notes }, outcome) {
    const asked = element("p", "control", element("b", "", control.replace("_", " ")), " ", text);
    const remarks = [...notes, ...(outcome?.notes ?? [])].map((note) => element("span", `badge ${tone(note)}`, note));
    const answer = outcome?.text && element("p", "aside", `→ ${outcome.text}`);
    return [asked, answer, remarks.length && element("div", "remarks", ...remarks), problem(outcome?.error)];
  }

  /** `notes` are the later entries that refer back to this one, by kind. */
  function entryNode(entry, notes) {
    const result = entry.kind === "tool_result" && element("code", "", element("b", "", entry.name), " → ", entry.output);
    const remarks = [
      entry.status && tone(entry.status) !== "good" && !notes.transcript && badge(entry.status),
      notes.cut && element("span", "badge warn", `cut at ${duration(notes.cut.heard_ms / 1000)}`),
      entry.inferred && badge("inferred"),
      entry.covers && element("span", "badge", `stands for ${entry.covers} entries`),
      notes.blocked && badge("blocked"),
      entry.delivered === false && element("span", "badge warn", "not delivered"),
      entry.images?.length && element("span", "badge", `images: ${entry.images.length}`),
    ].filter(Boolean);
    const said = entry.control ? controlNodes(entry, notes.outcome) : [wordsNode(entry, notes)];
    const body = element("div", "body", ...said, ...(entry.parts ?? []).map(partNode), result);
    if (remarks.length) body.append(element("div", "remarks", ...remarks));
    body.append(...[problem(entry.error), problem(notes.blocked?.error)].filter(Boolean));
    const who = element("div", "who", element("b", "", entry.given ? "Audio" : SPEAKERS.get(entry.kind)), element("time", "", clock(entry.at)));
    const node = titled(element("article", "entry", who, body), entry.id ?? entry.call_id);
    node.dataset.kind = entry.kind;
    node.onclick = () => {
      if (!getSelection().isCollapsed) return;
      cursor.toSeq(entry.seq ?? cursor.event.seq, playedAt.get(entry.id) ?? entry.at);
    };
    return node;
  }

  const playback = call.lanes.find((lane) => lane.name === "Playback").bars;
  const playedAt = new Map(playback.map((bar) => [bar.id, bar.start])); // what was heard comes after what was not
  const spoken = history.filter((entry) => SPEAKERS.has(entry.kind));
  const corrections = history.filter((entry) => !SPEAKERS.has(entry.kind));
  const rows = []; // one for each of `spoken`, made when it is first shown and again when its notes change
  const ROWS_PER_SHEET = 100; // the browser lays out only the sheets that are in view
  const sheets = spoken.filter((_, index) => index % ROWS_PER_SHEET === 0).map(() => element("div", "sheet"));
  $("history").append(...sheets);

  /** A sheet gets its true height only once it is in view, which moves the end again. */
  function showEnd() {
    box.scrollTop = box.scrollHeight;
    const left = box.scrollTop;
    requestAnimationFrame(() => requestAnimationFrame(() => box.scrollTop >= left - 4 && (box.scrollTop = box.scrollHeight)));
  }

  function showEntries(seq) {
    const open = valueAt(pending, seq);
    const follows = cursor.byUser || box.scrollTop + box.clientHeight >= box.scrollHeight - 4;
    const notes = new Map();
    for (const note of [...corrections.filter((entry) => entry.seq <= seq), ...open.filter(subjectOf)]) {
      notes.set(subjectOf(note), { ...notes.get(subjectOf(note)), [note.kind]: note });
    }
    const notesOf = (entry) => notes.get(entry.id) ?? {};
    spoken.forEach((entry, index) => {
      const [row, later, version] = [rows[index], entry.seq > seq, Object.keys(notesOf(entry)).join()];
      const sheet = sheets[Math.floor(index / ROWS_PER_SHEET)];
      if (index % ROWS_PER_SHEET === 0) sheet.toggleAttribute("hidden", later);
      if (later || row?.version === version) return row?.node.toggleAttribute("hidden", later);
      rows[index] = { node: entryNode(entry, notesOf(entry)), version };
      if (row) row.node.replaceWith(rows[index].node);
      else sheet.append(rows[index].node);
    });
    const unfinished = open.filter((entry) => SPEAKERS.has(entry.kind));
    $("pending").replaceChildren(...unfinished.map((entry) => entryNode(entry, notesOf(entry))));
    if (follows) showEnd();
  }

  function showOwed(seq, at) {
    $("owed").replaceChildren(...valueAt(owed, seq).map((debt) => {
      const others = debt.waits_on.filter((cause) => cause !== debt.id);
      const what = [element("b", "", debt.kind), " ", element("code", "", debt.id)];
      if (others.length) what.push(" waits on ", element("code", "", others.join(", ")));
      return element("li", "", element("span", "", ...what), element("time", "", call.timed && `for ${duration(Math.min(at, call.seconds) - debt.since)}`));
    }));
  }

  cursor.addEventListener("step", () => {
    const { seq } = cursor.event;
    const [input, output] = valueAt(totals, seq);
    $("as-of").textContent = `so far: ${count(input)} / ${count(output)} tokens`;
    showEntries(seq);
  });
  cursor.addEventListener("move", () => showOwed(cursor.event.seq, cursor.time));
}
