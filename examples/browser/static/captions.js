const NEAR_END = 24; // pixels
const KEYS_BACK = ["Home", "PageUp", "ArrowUp"];

// One line for each id, changed in place. Words go in as `textContent`, so nothing that is said can turn into markup.
export class Captions {
  lines = new Map();
  typed = []; // lines that the app has yet to give an id
  following = true;

  constructor(view) {
    this.view = view;
    // A phone's keyboard, or a longer status, makes the view smaller.
    new ResizeObserver(() => this.follow()).observe(view);
    let top = 0;
    view.onscroll = () => {
      const below = view.scrollHeight - view.scrollTop - view.clientHeight;
      if (view.scrollTop < top) this.following &&= below < 1; // at the very end, it is the text that shrank
      else if (view.scrollTop > top && below < NEAR_END) this.following = true;
      top = view.scrollTop;
    };
    // A key's scrolling starts slowly, and the next word would stop it.
    view.onkeydown = ({ key }) => {
      if (!KEYS_BACK.includes(key) || !view.scrollTop) return;
      this.following = false;
      top = view.scrollTop;
    };
  }

  follow() {
    if (this.following) this.view.scrollTop = this.view.scrollHeight;
  }

  add(className, textContent = "") {
    return this.view.appendChild(Object.assign(document.createElement("p"), { className, textContent }));
  }

  line(id, speaker) {
    if (!this.lines.has(id)) this.lines.set(id, this.add(speaker));
    return this.lines.get(id);
  }

  type(text) {
    const line = this.add("user", text);
    line.dataset.note = "Waiting";
    this.typed.push(line);
    this.following = true;
    this.follow();
  }

  show({ type, id, speaker, text, final, why }) {
    const known = this.lines.get(id);
    if (type === "caption") Object.assign(this.line(id, speaker), { textContent: text, ariaBusy: !final });
    if (type === "speaking") this.line(id, "user").ariaBusy = true;
    if (type === "spoken" && known) known.ariaBusy = false;
    if (type === "queued") this.lines.set(id, this.typed.shift());
    if (type === "sent" && known) delete known.dataset.note;
    if (type === "cut") this.line(id, "assistant").dataset.note ??= why;
    if (type === "unanswered") this.add("notice", "No answer came. Please try again.");
    this.follow();
  }

  // No more will come, so nothing may look as if it were still under way.
  end() {
    for (const line of this.view.children) {
      if (line.dataset.note === "Waiting") line.dataset.note = "Not sent";
      if (line.ariaBusy === "true") line.dataset.note ??= "Cut off";
      line.ariaBusy = false;
    }
    this.typed = [];
    this.follow();
  }

  clear() {
    this.lines.clear();
    this.view.replaceChildren();
    this.following = true;
  }
}
