import { call } from "./api.js";
import { byId, colour, element } from "./dom.js";
import { plot } from "./plot.js";

export async function refreshFleet() {
  let queues, notice;
  try {
    ({ queues } = await call("GET", "/v1/fleet"));
    notice = queues.length ? "" : "No worker is running. Start one with chat-worker run.";
  } catch (error) {
    notice = error.status === 401 ? "Only an operator's key sees the fleet." : error.message;
  }
  Object.assign(byId("fleet-notice"), { textContent: notice, hidden: !notice });
  byId("fleet").hidden = !queues;
  if (!queues) return;
  plot(queues.flatMap((queue) => queue.workers));
  // Someone may be copying a pid.
  if (getSelection().isCollapsed || !byId("queues").contains(getSelection().anchorNode)) {
    byId("queues").replaceChildren(...queues.map(queueCard));
  }
}

function queueCard({ model, waiting, running, workers, poisoned }) {
  const ready = workers.filter((worker) => worker.activity === "ready").length;
  const figures = { waiting, running, workers: ready, ...(poisoned.length && { poisoned: poisoned.length }) };
  const tiles = Object.entries(figures).map(([name, count]) => element("p", "", element("strong", "", count), name));
  return element(
    "section",
    "card",
    element("h2", "", "Queue"),
    element("h3", "", model),
    element("div", "figures", ...tiles),
    ...(workers.length ? workers.map(workerRow) : [element("p", "muted", "Jobs wait here until a worker starts.")]),
  );
}

function workerRow({ id, activity, running, slots, host, pid }) {
  const bar = element("div");
  bar.style.width = `${(100 * running) / slots}%`;
  const row = element(
    "div",
    `worker ${activity}`,
    element("p", "", element("i", "dot"), element("code", "", id), element("span", "activity", activity)),
    element("div", "load", bar),
    element("p", "", element("span", "place", `pid ${pid} on ${host}`), element("span", "", `${running} of ${slots} slots`)),
  );
  return colour(row, id);
}
