import { colour, element } from "./dom.js";

const ENDINGS = { cancelled: "Stopped", length: "Cut off at the token limit" };
const NO_RESULT = "The reply ended before the result came.";

/** Draws one reply from its events. */
export class Answer {
  #parts = element("div", "parts");
  #footer = element("footer");
  #state = element("span", "state", "Waiting for a worker…");
  #authors = [];
  /** The steps that await their result. */
  #tools = new Map();
  /** How much of the coming text is already there. */
  #repeated = 0;
  /** What is drawn. One worker's run of text is kept as one event, since storage is small. */
  events = [];
  node = element("article", "assistant open", this.#parts, this.#footer);

  constructor() {
    this.#footer.append(this.#state);
  }

  add(event) {
    this.#state.textContent = "Writing…";
    if (event.type === "reset") return this.#reset(event);
    if (event.type !== "token") return this.#draw(event);
    const text = event.text.slice(this.#repeated);
    this.#repeated = Math.max(0, this.#repeated - event.text.length);
    if (text) this.#draw({ ...event, text });
  }

  end(final) {
    this.node.classList.remove("open");
    const tokens = final.usage && `${final.usage.completion_tokens} tokens`;
    this.#state.textContent = [tokens, ENDINGS[final.finish_reason]].filter(Boolean).join(" · ");
    for (const call_id of this.#tools.keys()) this.#addResult({ call_id, content: NO_RESULT, failed: true });
    if (final.error) this.#parts.append(element("p", "failure", final.error.message));
  }

  #draw(event) {
    const last = this.events.at(-1);
    if ("text" in event && last?.type === event.type && last.worker === event.worker) last.text += event.text;
    else this.events.push({ ...event });
    if (event.type === "token") this.#addText(event);
    if (event.type === "reasoning") this.#addReasoning(event);
    if (event.type === "tool_call") this.#addCall(event);
    if (event.type === "tool_result") this.#addResult(event);
  }

  #addText({ text, worker }) {
    const paragraph = this.#last("text", () => Object.assign(element("p", "text"), { dir: "auto" }));
    const previous = this.#authors.at(-1)?.worker;
    if (previous !== worker) {
      const label = colour(element("span", "author", element("i", "dot"), element("code", "", worker)), worker);
      this.#authors.push({ worker, label });
      this.#state.before(label);
    }
    if (previous !== worker || !paragraph.lastChild) {
      const run = colour(element("span", previous && previous !== worker ? "takeover" : ""), worker);
      run.title = `Worker ${worker}`;
      paragraph.append(run);
    }
    paragraph.lastChild.append(text);
  }

  #addReasoning({ text }) {
    const make = () => element("details", "reasoning", element("summary", "", "Reasoning"), element("p"));
    this.#last("reasoning", make).lastChild.append(text);
  }

  #addCall({ call }) {
    const request = element("pre", "", element("b", "", call.name), ` ${JSON.stringify(call.arguments)}`);
    const step = element("div", "tool", request, element("pre", "result", "Running…"));
    this.#tools.set(call.id, step);
    this.#parts.append(step);
  }

  #addResult({ call_id, content, failed }) {
    const step = this.#tools.get(call_id);
    if (!this.#tools.delete(call_id)) return;
    step.classList.toggle("failed", failed);
    step.lastChild.textContent = content;
  }

  /** After a worker's reset its tools stay run, and it resends the text before them. After any other, all comes again. */
  #reset({ worker }) {
    const events = this.events.splice(0);
    const kept = worker ? events.slice(0, events.findLastIndex(({ type }) => type === "tool_result") + 1) : [];
    this.#parts.replaceChildren();
    this.#tools.clear();
    this.#authors.splice(0).forEach(({ label }) => label.remove());
    kept.forEach((event) => this.#draw(event));
    this.#repeated = kept.reduce((sum, { type, text }) => sum + (type === "token" ? text.length : 0), 0);
  }

  #last(kind, make) {
    if (!this.#parts.lastChild?.classList.contains(kind)) this.#parts.append(make());
    return this.#parts.lastChild;
  }
}
