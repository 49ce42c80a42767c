// Draws the tokens per second of the last half minute, stacked by worker.

import { byId, colour } from "./dom.js";

const WIDTH = 300;
const HEIGHT = 90;
const SPAN = 30;
// Workers report their counts out of step with our asking, so a rate is taken over a few samples.
const SMOOTHING = 3;

/** Each is {time, counts, rates}, where the last two map a worker to its tokens and its tokens/s. */
const samples = [];

export function plot(workers) {
  const time = performance.now() / 1000;
  const counts = new Map(workers.map((worker) => [worker.id, worker.tokens]));
  const rates = new Map();
  for (const [id, count] of counts) {
    const earlier = samples.slice(-SMOOTHING).find((sample) => sample.counts.has(id));
    if (earlier) rates.set(id, Math.max(0, count - earlier.counts.get(id)) / (time - earlier.time));
  }
  samples.push({ time, counts, rates });
  while (samples[1]?.time < time - SPAN) samples.shift();
  draw(time);
}

function draw(now) {
  const totals = samples.map(({ rates }) => [...rates.values()].reduce((sum, rate) => sum + rate, 0));
  const peak = Math.max(...totals);
  const point = (rate, index) => {
    const x = WIDTH * (1 - (now - samples[index].time) / SPAN);
    return `${x.toFixed(1)},${(HEIGHT * (1 - rate / (1.1 * peak))).toFixed(1)}`;
  };

  const shapes = [];
  let floor = samples.map(() => 0);
  for (const id of new Set(samples.flatMap(({ rates }) => [...rates.keys()]))) {
    const own = samples.map(({ rates }) => rates.get(id) ?? 0);
    if (!own.some(Boolean)) continue;
    const roof = floor.map((height, index) => height + own[index]);
    const top = roof.map(point);
    // An idle worker's line would cover that of the worker beneath it.
    const edge = top.map((at, index) => (index && (own[index] || own[index - 1]) ? "L" : "M") + at);
    shapes.push(path("area", id, `M${[...top, ...floor.map(point).reverse()].join("L")}Z`));
    shapes.push(path("edge", id, edge.join("")));
    floor = roof;
  }
  byId("plot").replaceChildren(...shapes);
  byId("rate").textContent = Math.round(totals.at(-1)).toLocaleString();
  byId("peak").textContent = peak ? `peak ${Math.round(peak).toLocaleString()}` : "";
}

function path(className, worker, outline) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", "path");
  node.setAttribute("class", className);
  node.setAttribute("d", outline);
  return colour(node, worker);
}
