import { Answer } from "./answer.js";
import { call, follow, persistently } from "./api.js";
import { byId, element, memory } from "./dom.js";

const NEAR_THE_END = 60;

/** Each is a question and its reply: {text, options, key, reply, stopped, events, final}. */
let turns = memory.get("chat", []);
let leaving = new AbortController();

const save = () => memory.set("chat", turns);
export const isBusy = () => turns.length > 0 && !turns.at(-1).final;

export function restore() {
  turns.forEach(show);
  refresh();
}

export function ask(text, options) {
  const key = crypto.getRandomValues(new Uint32Array(4)).join("-");
  turns.push({ text: text.toWellFormed(), options, key });
  save();
  show(turns.at(-1));
  refresh();
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
}

export function stop() {
  if (!isBusy()) return;
  turns.at(-1).stopped = true;
  save();
  cancel(turns.at(-1));
}

export function clear() {
  stop();
  leaving.abort();
  leaving = new AbortController();
  turns = [];
  save();
  byId("turns").replaceChildren();
  refresh();
}

function cancel({ reply }) {
  if (reply) persistently(() => call("POST", `/v1/replies/${reply.id}/cancel`)).catch(console.warn);
}

function refresh() {
  byId("welcome").hidden = turns.length > 0;
  byId("send").hidden = isBusy();
  byId("stop").hidden = !isBusy();
  byId("turns").ariaBusy = isBusy();
}

async function show(turn) {
  const answer = new Answer();
  keepingTheEnd(() => {
    byId("turns").append(Object.assign(element("p", "user", turn.text), { dir: "auto" }), answer.node);
    turn.events?.forEach((event) => answer.add(event));
  });
  if (!turn.final) await finish(turn, answer, leaving.signal);
  keepingTheEnd(() => answer.end(turn.final));
}

/** After a reload this runs again: the key finds the same reply, and its events are read from the start. */
async function finish(turn, answer, signal) {
  const onEvent = (event) => keepingTheEnd(() => answer.add(event));
  try {
    turn.reply ??= await persistently(() => create(turn), signal);
    save();
    if (turn.stopped) cancel(turn);
    turn.final = await follow(turn.reply, onEvent, signal);
  } catch (error) {
    turn.final = { error: { message: error.message } };
  }
  turn.events = answer.events;
  save();
  refresh();
}

function create(turn) {
  const answered = turns.filter((earlier) => earlier.final?.messages);
  const history = answered.flatMap(({ text, final }) => [{ role: "user", content: text }, ...final.messages]);
  return call("POST", "/v1/replies", {
    body: { ...turn.options, messages: [...history, { role: "user", content: turn.text }] },
    headers: { "Idempotency-Key": turn.key },
  });
}

/** Follows the growing text, unless the reader has scrolled up. */
function keepingTheEnd(change) {
  const scroller = byId("scroller");
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END;
  change();
  if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
}
