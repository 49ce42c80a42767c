export const byId = (id) => document.getElementById(id);

/** Strings among the children become text nodes. Nothing on this page is ever parsed as HTML. */
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** What a reload keeps, for this tab alone. Where storage is off or full, the page works without it. */
export const memory = {
  get(name, fallback) {
    try {
      return JSON.parse(sessionStorage.getItem(name)) ?? fallback;
    } catch {
      return fallback;
    }
  },
  set(name, value) {
    try {
      sessionStorage.setItem(name, JSON.stringify(value));
    } catch (error) {
      console.warn(`A reload will lose the ${name}.`, error);
    }
  },
};

const COLOURS = 8;
const workersSeen = memory.get("workers", []);

/** Gives the node a worker's colour. Colours go out in turn, so that neighbours differ. */
export function colour(node, worker) {
  if (!worker) return node;
  if (!workersSeen.includes(worker)) {
    workersSeen.push(worker);
    memory.set("workers", workersSeen);
  }
  node.dataset.colour = workersSeen.indexOf(worker) % COLOURS;
  return node;
}
