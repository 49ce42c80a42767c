// The chat: its turns, what of them the model gets, and what a reload keeps.

import { emptyLog } from "./answer.js";
import { access } from "./api.js";
import { beforeLeaving, byId, element, memory } from "./dom.js";
import { followTheEnd } from "./scroll.js";
import { Turn } from "./turn.js";

const NEW_KEY = "The key has changed. What is above is no longer sent.";

/** Fires "change" when a turn begins or ends, and "failure" with the record of a turn that has failed. */
export const changes = new EventTarget();

let turns = [];
let leaving = new AbortController();

export const isBusy = () => turns.some(({ record }) => !record.final && !record.isRetired);
export const lastRecord = () => turns.at(-1)?.record;

export function restore() {
  // A tab that was open before an upgrade has records without a log.
  const upgraded = ({ events = [], key, ...record }) => ({
    images: [],
    idempotencyKey: key,
    log: { ...emptyLog(), events },
    ...record,
  });
  memory.get("chat", []).map(upgraded).forEach(show);
  refresh();
  beforeLeaving(save);
}

/** The question is {text, images, system, options}. It replaces a failed try at it that has nothing to show. */
export function ask(question) {
  const last = lastRecord();
  if (last?.final?.error && !last.log.events.length && last.text === question.text) turns.pop().node.remove();
  const idempotencyKey = crypto.getRandomValues(new Uint32Array(4)).join("-");
  show({ ...question, idempotencyKey, apiKey: access.key, log: emptyLog() });
  refresh();
  followTheEnd();
}

export function stop() {
  turns.forEach((turn) => turn.stop());
}

export function clear() {
  stop();
  leaving.abort();
  leaving = new AbortController();
  turns = [];
  byId("turns").replaceChildren();
  refresh();
  followTheEnd();
}

/** Keeps the turns so far on the page, and out of every later request: they may be another tenant's. */
export function retire() {
  stop();
  for (const { record } of turns) record.isRetired ||= Boolean(record.reply) || !record.final;
  refresh();
}

async function show(record) {
  const history = turns
    .filter((earlier) => earlier.record.final?.messages && !earlier.record.isRetired)
    .flatMap((earlier) => [earlier.message, ...earlier.record.final.messages]);
  const turn = new Turn(record);
  turns.push(turn);
  byId("turns").append(turn.node);
  if (record.final) return;

  await turn.run(history, save, leaving.signal);
  delete record.apiKey;
  refresh();
  if (record.final.error && record === lastRecord() && !record.isRetired) {
    changes.dispatchEvent(new CustomEvent("failure", { detail: record }));
  }
}

function refresh() {
  save();
  byId("welcome").hidden = turns.length > 0;
  byId("turns").ariaBusy = isBusy();
  byId("turns").querySelector(".divider")?.remove();
  turns.findLast(({ record }) => record.isRetired)?.node.after(element("p", "divider", NEW_KEY));
  changes.dispatchEvent(new Event("change"));
}

function save() {
  const records = turns.map(({ record }) => record);
  memory.set("chat", records);
}
