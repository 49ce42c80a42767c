// Draws one reply from its events.

import { colour, element } from "./dom.js";
import { Prose } from "./prose.js";
import { dataCard, Step } from "./steps.js";

const STEP_EVENTS = ["approval_request", "input_request", "decision", "tool_call", "progress", "tool_result"];

const isWriting = ({ type }) => type === "token" || type === "reasoning";

/** What was read of a reply. It is stored with the chat, so a reload or an expiry takes nothing away. */
export const emptyLog = () => ({
  /** One worker's run of text is kept as one event, since storage is small. */
  events: [],
  /** How much of the coming text is already there. */
  repeated: 0,
});

export class Answer {
  parts = element("div", "parts");
  authors = element("span", "authors");
  #log;
  #decide;
  /** By the id of their call. */
  #steps = new Map();
  /** The text or the reasoning that is growing. */
  #prose = null;
  #thought = null;
  #author = null;

  /** `decide` sends the user's decision, given a call's id and the body. */
  constructor(log, decide) {
    this.#log = log;
    this.#decide = decide;
    this.#redraw(log.events);
  }

  /** The answer as the model wrote it. */
  get text() {
    return this.#log.events.map(({ type, text }) => (type === "token" ? text : "")).join("");
  }

  add(event) {
    if (event.type === "reset") return this.#reset(event);
    if (event.type !== "token") return this.#draw(event);
    const text = event.text.slice(this.#log.repeated);
    this.#log.repeated = Math.max(0, this.#log.repeated - event.text.length);
    if (text) this.#draw({ type: "token", text, worker: event.worker });
  }

  end() {
    this.#finishWriting();
    this.#steps.forEach((step) => step.end());
  }

  #draw(event) {
    const last = this.#log.events.at(-1);
    if (isWriting(event) && last?.type === event.type && last.worker === event.worker) last.text += event.text;
    else this.#log.events.push({ ...event });

    const callId = event.call?.id ?? event.call_id;
    if (event.type === "token") this.#addText(event);
    else if (event.type === "reasoning") this.#addReasoning(event);
    else if (event.type === "data") this.#addData(event);
    else if (callId && STEP_EVENTS.includes(event.type)) this.#stepOf(callId).add(event);
  }

  #addText({ text, worker }) {
    if (!this.#prose) {
      if (!text.trim()) return;
      this.#finishWriting();
      this.#prose = new Prose();
      this.parts.append(this.#prose.node);
    }
    const isTakeover = Boolean(this.#author) && this.#author !== worker;
    if (this.#author !== worker) {
      this.authors.append(colour(element("span", "author", element("i", "dot"), element("code", "", worker)), worker));
      this.#author = worker;
    }
    this.#prose.append(text, worker, isTakeover);
  }

  #addReasoning({ text }) {
    if (!this.#thought) {
      this.#finishWriting();
      const thought = element("details", "reasoning", element("summary", "", "Reasoning"), element("p", "", ""));
      thought.open = true;
      thought.lastChild.dir = "auto";
      thought.firstChild.onclick = () => thought.classList.add("chosen");
      this.parts.append(thought);
      this.#thought = thought;
    }
    const written = this.#thought.lastChild.firstChild;
    written.appendData(written.length ? text : text.trimStart());
  }

  /** Calls run side by side, so a call's data goes under its own step, after any that it has there. */
  #addData(event) {
    let above = this.#steps.get(event.call_id)?.node;
    while (above?.nextSibling?.matches(".sources, .data")) above = above.nextSibling;
    this.parts.insertBefore(dataCard(event), above?.nextSibling ?? null);
  }

  #stepOf(callId) {
    if (!this.#steps.has(callId)) {
      this.#finishWriting();
      this.#steps.set(callId, new Step((decision) => this.#decide(callId, decision)));
      this.parts.append(this.#steps.get(callId).node);
    }
    return this.#steps.get(callId);
  }

  /** Reasoning folds away once the model moves on, unless the reader has opened or closed it. */
  #finishWriting() {
    this.#prose?.draw();
    if (this.#thought && !this.#thought.classList.contains("chosen")) this.#thought.open = false;
    this.#prose = this.#thought = null;
  }

  /** After a worker's reset its tools stay run, and it resends the text before them. After any other, all comes again. */
  #reset({ worker }) {
    const settled = this.#log.events.findLastIndex(({ type }) => type === "tool_result");
    const kept = worker ? this.#log.events.filter((event, index) => index < settled || !isWriting(event)) : [];
    this.#redraw(kept);
    this.#log.repeated = this.text.length;
  }

  #redraw(events) {
    this.#log.events = [];
    this.#prose = this.#thought = this.#author = null;
    this.#steps.clear();
    this.parts.replaceChildren();
    this.authors.replaceChildren();
    events.forEach((event) => this.#draw(event));
  }
}
