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
    $("position").value = `${call.timed ? `${clock(cursor.time, 2)} · ` : ""}event ${cursor.event.seq}`;
  });
}

/** `page.html#120` opens at record 120. */
function followAddress() {
  if (/^#\d+$/.test(location.hash)) cursor.toSeq(Number(location.hash.slice(1)));
  else cursor.toSeq(Infinity, 0);
}

showTransport();
showTimeline();
showConversation();
showHeader(showTurns());
showEvents();
offerPlayback();
window.onhashchange = followAddress;
followAddress();
