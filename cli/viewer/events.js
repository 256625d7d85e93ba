// Every record, with a filter and the current one's fields.

function showEvents() {
  const ROW_PX = 22;
  const [box, list] = [$("events"), $("event-rows")];
  const familyOf = (event) => event.type.split(".")[0];
  // Numbers stay as they were written, where the browser can do that.
  const parse = (json) => JSON.parse(json, (_, value, context) => (typeof value === "number" && context && JSON.rawJSON ? JSON.rawJSON(context.source) : value));
  const reveal = revealer(box);
  let shown = events;

  function gist(event) {
    const fields = Object.entries(parse(event.fields));
    const isId = ([name]) => Number(name.endsWith("id"));
    function brief([name, value]) {
      const json = JSON.stringify(value).slice(0, 120);
      if (name === "text") return json;
      return /^["[{]/.test(json) ? json.replaceAll('"', "") : `${name}=${json}`;
    }
    return fields.sort((a, b) => isId(a) - isId(b)).map(brief).join(" ");
  }

  // Only the rows in view exist.
  function draw() {
    const first = Math.floor(box.scrollTop / ROW_PX);
    list.replaceChildren(...shown.slice(first, first + Math.ceil(box.clientHeight / ROW_PX) + 1).map((event, n) => {
      const cells = [String(event.seq), call.timed ? clock(event.at, 2) : "", event.type, gist(event)].map((text) => element("span", "", text));
      const row = element("div", "event", ...cells);
      row.classList.toggle("trouble", event.trouble);
      row.classList.toggle("current", event === cursor.event);
      row.classList.toggle("later", event.seq > cursor.event?.seq);
      row.style.top = `${(first + n) * ROW_PX}px`;
      row.onclick = () => cursor.toIndex(event.index);
      return row;
    }));
  }

  function follow() {
    if (cursor.event) reveal(lastUpTo(shown, cursor.event.seq, (event) => event.seq) * ROW_PX, ROW_PX);
    draw();
  }

  function filter() {
    const [words, family] = [$("search").value.toLowerCase().split(/\s+/).filter(Boolean), $("family").value];
    shown = events.filter((event) => {
      if (family && (family === "!" ? !event.trouble : familyOf(event) !== family)) return false;
      return words.every((word) => event.type.includes(word) || event.fields.toLowerCase().includes(word));
    });
    $("event-count").textContent = shown.length === events.length ? count(events.length) : `${count(shown.length)} of ${count(events.length)}`;
    list.style.height = `${shown.length * ROW_PX}px`;
    follow();
  }

  const families = [...new Set(events.map(familyOf))].sort();
  $("family").append(new Option("All", ""), new Option("Trouble", "!"), ...families.map((name) => new Option(name)));
  $("search").oninput = $("family").onchange = filter;
  box.onscroll = draw;
  box.onkeydown = (key) => {
    const { seq } = cursor.event;
    if (key.key !== "ArrowDown" && key.key !== "ArrowUp") return;
    key.preventDefault();
    const event = key.key === "ArrowDown" ? shown.find((other) => other.seq > seq) : shown.findLast((other) => other.seq < seq);
    if (event) cursor.toIndex(event.index);
  };
  new ResizeObserver(draw).observe(box);
  cursor.addEventListener("step", () => {
    const { seq, at, type, fields } = cursor.event;
    $("inspector").replaceChildren(element("b", "", type), `  event ${seq}${call.timed ? ` at ${at} s` : ""}\n`, JSON.stringify(parse(fields), null, 2));
    follow();
  });
  filter();
}
