// The operator's panel: queues, workers, and the button that kills one.

import { access, call } from "./api.js";
import { button, byId, colour, element, morph, onAction, say } from "./dom.js";
import { plot } from "./plot.js";

/** Fires "change" when `canKill` may answer otherwise. */
export const fleetChanges = new EventTarget();

/** The key that may not see the fleet. Nothing more is asked until the page has another. */
let refusedKey = null;
/** The workers that the gateway would kill for us, and those that it has been asked to. */
let killable = [];
const killed = new Set();

export const canKill = (worker) => killable.includes(worker) && !killed.has(worker);

export async function kill(worker) {
  killed.add(worker);
  fleetChanges.dispatchEvent(new Event("change"));
  try {
    await call("DELETE", `/v1/fleet/workers/${worker}`);
  } catch (error) {
    killed.delete(worker);
    say(byId("fleet-notice"), error.message);
  }
}

export async function refresh() {
  const key = access.key;
  if (key === refusedKey) return;
  let fleet, notice;
  try {
    fleet = await call("GET", "/v1/fleet");
    notice = fleet.queues.length ? "" : "No worker is running. Start one with chat-worker run.";
  } catch (error) {
    notice = error.message;
    if (error.status === 401 || error.status === 403) refusedKey = key;
  }
  if (key !== access.key) return;
  if (fleet) refusedKey = null;
  document.body.classList.toggle("no-fleet", key === refusedKey);
  say(byId("fleet-notice"), notice);
  byId("fleet").hidden = !fleet;
  killable = fleet?.killable ?? [];
  fleetChanges.dispatchEvent(new Event("change"));
  if (!fleet) return;
  plot(fleet.queues.flatMap((queue) => queue.workers));
  morph(byId("queues"), fleet.queues.map(queueCard));
}

function queueCard({ model, waiting, running, paused, workers, poisoned }) {
  const ready = workers.filter((worker) => worker.activity === "ready").length;
  const figures = {
    waiting,
    running,
    ...(paused && { paused }),
    [ready === 1 ? "worker" : "workers"]: ready,
    ...(poisoned.length && { poisoned: poisoned.length }),
  };
  const tiles = Object.entries(figures).map(([name, count]) => element("p", "", element("strong", "", count), name));
  const rows = workers.toSorted((one, other) => one.id.localeCompare(other.id)).map(workerRow);
  const card = element(
    "section",
    "card",
    element("h2", "", "Queue"),
    element("h3", "", model),
    element("div", "figures", ...tiles),
    ...(rows.length ? rows : [element("p", "muted", "Jobs wait here until a worker starts.")]),
  );
  card.dataset.key = model;
  return card;
}

function workerRow({ id, activity, running, slots, host, pid }) {
  const load = Object.assign(element("progress"), { max: slots, value: running, ariaHidden: true });
  const killButton = Object.assign(button("Kill", "kill", "danger"), { ariaLabel: `Kill ${id}`, hidden: !canKill(id) });
  const row = element(
    "div",
    `worker ${activity}`,
    element("p", "", element("i", "dot"), element("code", "", id), element("span", "activity", activity), killButton),
    load,
    element("p", "", element("span", "place", `pid ${pid} on ${host}`), element("span", "slots", `${running} of ${slots} slots`)),
  );
  row.dataset.key = id;
  return colour(row, id);
}

export function start() {
  onAction(byId("queues"), "kill", (pressed) => kill(pressed.closest(".worker").dataset.key));
}
