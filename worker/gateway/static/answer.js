import { colour, element } from "./dom.js";

const ENDINGS = { cancelled: "Stopped", length: "Cut off at the token limit" };

/** Draws one reply from its events. */
export class Answer {
  #parts = element("div", "parts");
  #footer = element("footer");
  #state = element("span", "state", "Waiting for a worker…");
  #authors = [];
  #tools = new Map();
  node = element("article", "assistant open", this.#parts, this.#footer);

  constructor() {
    this.#footer.append(this.#state);
  }

  add(event) {
    this.#state.textContent = "Writing…";
    if (event.type === "token") this.#addText(event);
    if (event.type === "reasoning") this.#addReasoning(event);
    if (event.type === "tool_call") this.#addCall(event);
    if (event.type === "tool_result") this.#addResult(event);
    if (event.type === "reset") this.#reset();
  }

  end(final) {
    this.node.classList.remove("open");
    const tokens = final.usage && `${final.usage.completion_tokens} tokens`;
    this.#state.textContent = [tokens, ENDINGS[final.finish_reason]].filter(Boolean).join(" · ");
    if (final.error) this.#parts.append(element("p", "failure", final.error.message));
  }

  #addText({ text, worker }) {
    if (!text) return;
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
    if (!step) return;
    step.classList.toggle("failed", failed);
    step.lastChild.textContent = content;
  }

  /** Tools that ran stay run. */
  #reset() {
    this.#parts.querySelectorAll(".text, .reasoning").forEach((part) => part.remove());
    this.#authors.splice(0).forEach(({ label }) => label.remove());
  }

  #last(kind, make) {
    if (!this.#parts.lastChild?.classList.contains(kind)) this.#parts.append(make());
    return this.#parts.lastChild;
  }
}
