// Draws what tools do: a call with its approval, questions, progress and result, and the data that they emit.

import { element, link, picture, say } from "./dom.js";
import { approvalForm, questionForm } from "./forms.js";
import { safeLink } from "./markdown-inline.js";

const NO_RESULT = "The reply ended before the result came.";
const OUTCOMES = {
  approved: "Approved",
  denied: "Denied",
  answered: "Answered",
  timed_out: "Nobody decided in time",
  over_limit: "Too many replies are paused",
};
/** The controls that JSON leaves as they are, the marks that reorder text, and the invisible tags. */
const HIDDEN_CHARACTERS = /[\x7f-\x9f\u202a-\u202e\u2066-\u2069\u{e0000}-\u{e007f}]/gu;

/** One call of a tool. */
export class Step {
  #call = element("pre", "call");
  #result = element("pre", "result");
  #bar = Object.assign(element("progress"), { hidden: true, ariaLabel: "Progress" });
  /** The form that awaits the user, and the question that it asks. */
  #form = null;
  #question = "";
  #hasResult = false;
  #decide;
  node = element("div", "tool", this.#call, this.#result, this.#bar);

  constructor(decide) {
    this.#decide = decide;
  }

  add(event) {
    // A call can ask several things in turn, and a late decision must not answer the next one.
    const decide = (decision) => this.#decide({ ...decision, event_id: event.cursor });
    switch (event.type) {
      case "approval_request":
        this.#showCall(event.call);
        this.#ask(approvalForm(decide), "");
        break;
      case "input_request":
        this.#ask(questionForm(event, decide), event.question);
        break;
      case "decision":
        this.#showDecision(event);
        break;
      case "tool_call":
        this.#showCall(event.call);
        this.#showState("Running…");
        break;
      case "progress":
        if (!this.#hasResult) this.#showState(event.text || "Running…", event.fraction);
        break;
      case "tool_result":
        this.#showResult(event);
    }
  }

  end() {
    if (!this.#hasResult) this.#showResult({ content: NO_RESULT, failed: true });
  }

  #showCall(call) {
    this.#call.replaceChildren(element("b", "", call.name), ` ${asJson(call.arguments)}`);
  }

  #showState(text, fraction) {
    say(this.#result, text);
    this.#bar.hidden = typeof fraction !== "number";
    this.#bar.value = fraction ?? 0;
  }

  #ask(form, question) {
    this.#dropForm();
    this.#showState("");
    this.#result.before(form);
    this.#form = form;
    this.#question = question;
    this.node.classList.add("asking");
  }

  #dropForm() {
    this.#form?.remove();
    this.#form = null;
    this.node.classList.remove("asking");
  }

  #showDecision({ outcome, reason, answer }) {
    this.#dropForm();
    const detail = outcome === "answered" ? JSON.stringify(answer) : reason;
    const verdict = element("b", "", OUTCOMES[outcome] ?? outcome);
    const before = this.#question ? `${this.#question} ` : "";
    this.#result.before(element("p", `decision ${outcome}`, before, verdict, detail ? `: ${detail}` : ""));
    this.#showState(outcome === "answered" ? "Running…" : "");
  }

  #showResult({ content, failed, images = [] }) {
    this.#dropForm();
    this.#hasResult = true;
    this.#showState(content);
    this.node.classList.add(failed ? "failed" : "done");
    if (images.length) this.node.append(element("div", "pictures", ...images.map(picture)));
  }
}

/** JSON with hidden characters spelled out, so that the user approves what will really run. */
function asJson(value) {
  const spell = (unit) => `\\u${unit.charCodeAt().toString(16).padStart(4, "0")}`;
  return JSON.stringify(value).replace(HIDDEN_CHARACTERS, (found) => found.split("").map(spell).join(""));
}

/** What a tool emitted for the interface. Sources become a list of links, and anything else is JSON in a fold. */
export function dataCard({ name, value }) {
  const sources = /^sources?$/.test(name) ? [value].flat().map(sourceItem) : [];
  if (sources.length && sources.every(Boolean)) {
    return Object.assign(element("ul", "sources", ...sources), { ariaLabel: "Sources" });
  }
  return element("details", "data", element("summary", "", name), element("pre", "", JSON.stringify(value, null, 2)));
}

/** A source is an address, or an object with a `title` or a `url`. */
function sourceItem(source) {
  const { url, title = url } = typeof source === "string" ? { url: source } : (source ?? {});
  if (typeof title !== "string") return;
  const href = typeof url === "string" && safeLink(url);
  const label = element("span", "", title);
  if (!href) return element("li", "", label);
  return element("li", "", link(href, label, element("small", "", title === url ? "" : new URL(href).host)));
}
