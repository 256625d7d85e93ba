// The table of turns. It returns the ways in which the headline figures lead to it.

function showTurns() {
  const WITHOUT_WORDS = new Map([["speech", "speech"], ["input", "request"], ["response", "unasked"]]);
  const COLUMNS = new Map([
    ["At", (turn) => -turn.seq],
    ["Prompt", null],
    ["Outcome", (turn) => ["good", "plain", "warn", "bad"].indexOf(tone(turn.status))],
    ["Wait", (turn) => turn.wait?.seconds ?? -1],
    ["Silence", (turn) => turn.silence ?? -1],
    ["In / out", (turn) => (turn.usage.input_tokens ?? 0) + (turn.usage.output_tokens ?? 0)],
    ["Cost", (turn) => turn.cost?.known ?? -1],
  ]);
  const box = $("turns").closest(".scroll");
  const reveal = revealer(box);

  function rowOf(turn) {
    const { control, wait } = turn;
    const asked = turn.kind !== "response" && turn.text;
    const prompt = element("div", asked && !control ? "" : "aside", control && badge(control), asked || (!control && WITHOUT_WORDS.get(turn.kind)));
    const waited = element("td", "", wait?.inferred && "~", wait?.unended && "≥ ", duration(wait?.seconds));
    if (wait?.inferred) waited.title = "From the last piece of transcript: the provider gave no end of speech";
    const silence = element("td", `silence ${severity(turn.silence)}`, duration(turn.silence));
    silence.style.setProperty("--share", `${(100 * (turn.silence ?? 0)) / (call.longestSilence?.seconds || 1)}%`);
    const row = element(
      "tr", "",
      element("td", "", clock(turn.at)),
      titled(element("td", "", prompt), `${turn.text}\n${turn.id}`.trim()),
      titled(element("td", "", badge(turn.status), turn.inferred && badge("inferred")), turn.error),
      waited,
      silence,
      titled(element("td", "", tokens(turn.usage)), itemised(turn.usage)),
      titled(element("td", "", money(turn.cost)), unpriced(turn.cost)),
    );
    row.tabIndex = 0;
    row.onclick = () => choose(turn);
    row.onkeydown = (key) => key.key === "Enter" && row.click();
    return row;
  }

  const rows = new Map(call.turns.map((turn) => [turn, rowOf(turn)]));
  let current;
  function mark(turn) {
    const row = rows.get(turn);
    if (row === current && !cursor.byUser) return;
    current?.classList.remove("current");
    (current = row)?.classList.add("current");
    if (row) reveal(row.offsetTop, row.offsetHeight);
  }

  function choose(turn) {
    cursor.toSeq(turn.settledSeq ?? Infinity, turn.at);
    mark(turn);
  }

  /** The worst come first, and `At` is from the beginning. Returns the first turn. */
  function sortBy(name, reversed = false) {
    const key = COLUMNS.get(name);
    const sorted = call.turns.toSorted((a, b) => (key(b) - key(a)) * (reversed ? -1 : 1));
    const order = reversed === (name === "At") ? "descending" : "ascending";
    for (const [its, heading] of headings) heading.ariaSort = its === name ? order : null;
    [sortedBy, isReversed] = [name, reversed];
    $("turns").replaceChildren(...sorted.map((turn) => rows.get(turn)));
    box.scrollTop = 0;
    return sorted[0];
  }

  let [sortedBy, isReversed] = [null, false];
  const headings = new Map([...COLUMNS].map(([name, key]) => {
    return [name, element("th", "", key ? button("", () => sortBy(name, name === sortedBy && !isReversed), name) : name)];
  }));
  $("columns").append(...headings.values());
  sortBy("At");

  cursor.addEventListener("step", () => {
    const { seq } = cursor.event;
    mark(call.turns.findLast((turn) => turn.settledSeq === seq) ?? call.turns[lastUpTo(call.turns, seq, (turn) => turn.seq)]);
  });
  return { sortBy, choose, mark };
}
