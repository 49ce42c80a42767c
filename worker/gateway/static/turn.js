// One question and its reply: creates the reply, follows it, stops it, and says how it stands.

import { Answer } from "./answer.js";
import { call, fetchReply, follow, persistently } from "./api.js";
import { button, byId, copy, element, onAction, pause, picture, say } from "./dom.js";
import { canKill, fleetChanges, kill } from "./fleet.js";
import { finalStatus, isPaused, openStatus } from "./status.js";

/** Events do not tell a place in the queue or a worker's death, so the gateway is asked when they stop coming. */
const MIN_SILENCE = 400;
const MAX_POLL_INTERVAL = 5000;

export class Turn {
  /**
   * What is stored: {text, images, system, options, idempotencyKey, apiKey, reply, log, cursor, isStopping, final}.
   * `apiKey` is the key that asked. It is kept while the reply is open, since no other can stop it.
   */
  record;
  node;
  #answer;
  #model = element("span", "model");
  #state = Object.assign(element("span", "state"), { role: "status" });
  /** It stands above the box, since under the answer it would move with every line. */
  #kill = button("Kill its worker", "kill", "danger");
  #copy = Object.assign(button("Copy", "copy-answer"), { hidden: true, title: "Copy the answer as Markdown" });
  #problem = Object.assign(element("p"), { role: "alert" });
  #failure = Object.assign(element("div", "failure", this.#problem), { hidden: true });
  #last;
  #standing;
  #heardAt = performance.now();
  /** Which of our connections to the gateway are failing. */
  #outages = new Set();

  constructor(record) {
    this.record = record;
    this.#last = record.log.events.at(-1);
    this.#answer = new Answer(record.log, (callId, body) => this.#decide(callId, body));
    const footer = element("footer", "", this.#model, this.#answer.authors, this.#state, this.#copy);
    const article = element("article", "assistant", this.#answer.parts, this.#failure, footer);
    this.node = element("section", "turn", ...question(record), article);
    onAction(this.node, "copy-answer", (pressed) => copy(this.#answer.text.trim(), pressed));
    onAction(this.node, "copy-code", (pressed) => copy(pressed.closest(".code").lastChild.textContent, pressed));
    onAction(this.#kill, "kill", () => kill(this.#last.worker));
    if (record.final) this.#showEnd();
  }

  /**
   * Sees the reply to its end, and calls `onCreated` on the way.
   *
   * After a reload this runs again. The idempotency key then finds the same reply, and the cursor its next event.
   */
  async run(history, onCreated, leaving) {
    const ended = new AbortController();
    const signal = AbortSignal.any([leaving, ended.signal]);
    const { record } = this;
    fleetChanges.addEventListener("change", () => this.#showState(), { signal });
    signal.addEventListener("abort", () => this.#kill.remove());
    byId("composer").prepend(this.#kill);
    this.#showState();
    try {
      record.reply ??= await this.#persist("create", () => this.#create(history), signal);
      onCreated();
      if (record.isStopping) this.#cancel();
      this.#watch(signal);
      const onEvent = (event, cursor) => this.#add(event, cursor);
      const onConnection = (isUp) => this.#noteConnection("stream", isUp);
      record.final = await follow(record.reply, { after: record.cursor, onEvent, onConnection, signal });
    } catch (error) {
      record.final = { error: { message: error.message, code: error.code } };
    }
    ended.abort();
    this.#showEnd();
  }

  stop() {
    if (this.record.final || this.record.isStopping) return;
    this.record.isStopping = true;
    this.#showState();
    if (this.record.reply) this.#cancel();
  }

  /** The question as the model gets it. */
  get message() {
    const { text, images } = this.record;
    const kept = images.filter(({ data }) => data);
    const parts = kept.map(({ media_type, data }) => ({
      type: "image_url",
      image_url: { url: `data:${media_type};base64,${data}` },
    }));
    return { role: "user", content: kept.length ? [...parts, ...(text ? [{ type: "text", text }] : [])] : text };
  }

  #create(history) {
    const { system, options, idempotencyKey, apiKey } = this.record;
    const messages = [...(system ? [{ role: "system", content: system }] : []), ...history, this.message];
    const headers = { "Idempotency-Key": idempotencyKey };
    return call("POST", "/v1/replies", { body: { ...options, messages }, headers, key: apiKey });
  }

  #post(route, body) {
    const { reply, apiKey } = this.record;
    return this.#persist(route, () => call("POST", `/v1/replies/${reply.id}/${route}`, { body, key: apiKey }));
  }

  async #decide(callId, body) {
    const heardAt = this.#heardAt;
    const standing = await this.#post(`calls/${encodeURIComponent(callId)}`, body);
    if (heardAt !== this.#heardAt) return;
    this.#standing = standing;
    this.#heardAt = performance.now();
    this.#showState();
  }

  async #cancel() {
    try {
      await this.#post("cancel");
    } catch (error) {
      if (this.record.final) return;
      this.record.isStopping = false;
      this.#showProblem(`The reply could not be stopped. ${error.message}`);
      this.#showState();
    }
  }

  /** Repeats a call through an outage, which the status line shows. */
  #persist(name, attempt, signal) {
    return persistently(() => this.#noting(name, attempt()), signal);
  }

  async #noting(name, request) {
    try {
      const answer = await request;
      this.#noteConnection(name, true);
      return answer;
    } catch (error) {
      this.#noteConnection(name, !error.isOutage);
      throw error;
    }
  }

  #noteConnection(name, isUp) {
    if (isUp) this.#outages.delete(name);
    else this.#outages.add(name);
    this.#showState();
  }

  async #watch(signal) {
    while (!signal.aborted) {
      const heardAt = this.#heardAt;
      const silence = performance.now() - heardAt;
      if (silence >= MIN_SILENCE && !document.hidden) {
        const standing = await this.#noting("poll", fetchReply(this.record.reply)).catch(() => undefined);
        if (heardAt === this.#heardAt) this.#standing = standing;
        this.#showState();
      }
      await pause(Math.min(MIN_SILENCE + silence / 10, MAX_POLL_INTERVAL));
    }
  }

  #add(event, cursor) {
    this.record.cursor = cursor;
    this.#answer.add({ ...event, cursor });
    this.#last = event;
    this.#standing = undefined;
    this.#heardAt = performance.now();
    this.#noteConnection("poll", true);
  }

  #showState() {
    const { reply, options, isStopping, final } = this.record;
    say(this.#model, reply?.model ?? options.model ?? "");
    if (final) return;
    const [last, standing] = [this.#last, this.#standing];
    const isOffline = this.#outages.size > 0;
    say(this.#state, openStatus({ isCreated: Boolean(reply), isStopping, isOffline, last, standing }));
    this.node.classList.toggle("open", !isPaused(last, standing));
    const hasWorker = last?.type !== "paused" && standing?.status !== "waiting";
    this.#kill.hidden = isStopping || !hasWorker || !canKill(last?.worker);
  }

  #showEnd() {
    const { final } = this.record;
    this.#answer.end();
    this.#showState();
    say(this.#state, finalStatus(final));
    this.node.classList.remove("open");
    this.#copy.hidden = !this.#answer.text.trim();
    this.#showProblem(final.error?.message ?? "");
    if (final.error) this.#failure.append(button("Retry", "retry", "quiet"));
  }

  #showProblem(message) {
    this.#problem.textContent = message;
    this.#failure.hidden = !message;
  }
}

function question({ text, images }) {
  const pictures = images.length ? [element("div", "pictures", ...images.map(picture))] : [];
  return text ? [...pictures, Object.assign(element("p", "user", text), { dir: "auto" })] : pictures;
}
