"use strict";
// The files here are joined into one script. Text from the log only ever becomes text nodes.

const $ = (id) => document.getElementById(id);
const call = JSON.parse($("data").textContent);
const events = call.events.map(([seq, at, type, fields, trouble], index) => ({ index, seq, at, type, fields, trouble }));

const TONES = new Map([
  ...["answered", "completed", "complete", "ok", "heard in full"].map((status) => [status, "good"]),
  ...["interrupted", "incomplete", "unconfirmed", "silent", "cancelled", "not_run", "not heard in full"].map((status) => [status, "warn"]),
  ...["failed", "refused", "blocked", "lost", "timed_out", "error", "rejected", "down", "crash"].map((status) => [status, "bad"]),
]);
const tone = (status) => TONES.get(status) ?? "plain";

/** Of a silence, in seconds. */
const severity = (seconds) => (seconds >= 5 ? "bad" : seconds >= 2 ? "warn" : "plain");

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

function titled(node, title) {
  if (title) node.title = title;
  return node;
}

const badge = (status) => element("span", `badge ${tone(status)}`, status.replaceAll("_", " "));

function button(className, action, ...children) {
  const node = element("button", className, ...children);
  node.onclick = action;
  return node;
}

const count = (number) => (number ?? 0).toLocaleString("en-US");

/** In a log with no timings, the records' numbers stand in for them. */
function clock(seconds, digits = 1) {
  if (!call.timed) return `#${Math.floor(seconds)}`;
  const rounded = Number(seconds.toFixed(digits));
  return `${Math.floor(rounded / 60)}:${(rounded % 60).toFixed(digits).padStart(digits ? digits + 3 : 2, "0")}`;
}

function duration(seconds) {
  if (seconds === null || seconds === undefined) return "–";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  return seconds < 60 ? `${seconds.toFixed(seconds < 10 ? 2 : 1)} s` : clock(seconds, 0);
}

const elapsed = (seconds) => duration(call.timed ? seconds : null);

function money(cost) {
  if (!cost) return "–";
  const [dollars, tiny] = [`$${cost.known.toFixed(cost.known < 1 ? 4 : 2)}`, cost.known < 0.0001];
  if (cost.unknown.length) return tiny ? "unknown" : `≥ ${dollars}`;
  return tiny && cost.known ? "< $0.0001" : dollars;
}

const unpriced = (cost) => cost?.unknown.map((what) => `Unknown: ${what}`).join("\n");
const tokens = (usage) => (usage.input_tokens || usage.output_tokens ? `${count(usage.input_tokens)} / ${count(usage.output_tokens)}` : "–");
const itemised = (usage) => Object.entries(usage).map(([name, n]) => `${name.replaceAll("_", " ")}: ${count(n)}`).join("\n");

/** The index of the last item whose key is at most `limit`, or -1. The keys must be in order. */
function lastUpTo(items, limit, key) {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (key(items[middle]) <= limit) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

/** The value of a `Track` (see state.py) after record `seq`. */
function valueAt(changes, seq) {
  const last = lastUpTo(changes, seq, (change) => change[0]);
  if (last < 0) return [];
  let first = last;
  while (changes[first][1] || changes[first][3]) first--;
  let text = "";
  for (const [, head, middle, tail] of changes.slice(first, last + 1)) {
    text = text.slice(0, head) + middle + text.slice(text.length - tail);
  }
  return JSON.parse(text);
}

/**
 * Keeps a row of a scrolling box in view as the cursor moves. Playback does not take back a reader who scrolled away.
 * Unlike scrollIntoView, this never moves the page around the box.
 */
function revealer(box) {
  let last = null;
  const shows = ({ top, height }, margin) => top >= box.scrollTop + margin && top + height <= box.scrollTop + box.clientHeight;
  return (top, height) => {
    const follows = cursor.byUser || !last || shows(last, -last.height);
    last = { top, height };
    if (follows && !shows(last, height)) box.scrollTop = top - height * Math.floor(box.clientHeight / height / 2);
  };
}

/** The moment that the page shows. It fires `move` for any change, `step` for another event, `seek` for a user's jump. */
const cursor = new (class extends EventTarget {
  event = null;
  time = 0;
  cue = 0; // where Play begins: a turn is shown at its outcome, and played from its start
  byUser = true;

  toIndex(index, cue) {
    const event = events[Math.max(0, Math.min(events.length - 1, index))];
    if (event) this.#move(event, event.at, true, cue);
  }

  toSeq(seq, cue) {
    this.toIndex(lastUpTo(events, seq, (event) => event.seq), cue);
  }

  toTime(time, byUser = true) {
    if (events.length) this.#move(events[Math.max(0, lastUpTo(events, time, (event) => event.at))], time, byUser);
  }

  #move(event, time, byUser, cue = time) {
    const names = [event !== this.event && "step", "move", byUser && "seek"];
    Object.assign(this, { event, time, cue, byUser });
    for (const name of names.filter(Boolean)) this.dispatchEvent(new Event(name));
  }
})();
