// What every part of the page shares: building and changing nodes, the clipboard, and the tab's storage.

export const byId = (id) => document.getElementById(id);

/** Strings among the children become text nodes. Nothing on this page is ever parsed as HTML. */
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** A button for `onAction`. It has no listener of its own, so `morph` can keep or replace it freely. */
export function button(label, action, className) {
  const node = Object.assign(element("button", className, label), { type: "button" });
  node.dataset.action = action;
  return node;
}

/** Calls `handle` with the button, for each press of a button with this action within `root`. */
export function onAction(root, action, handle) {
  root.addEventListener("click", (event) => {
    const pressed = event.target.closest(`[data-action="${action}"]`);
    if (pressed && !isRepeat(event)) handle(pressed, event);
  });
}

/** The second click of a double click. By then the first has often put another button under the pointer. */
export const isRepeat = (click) => click.detail > 1;

/** A link to another site. Give it only what has passed `safeLink`. */
export function link(href, ...children) {
  const properties = { href, title: href, target: "_blank", rel: "noopener noreferrer nofollow" };
  return Object.assign(element("a", "", ...children), properties);
}

/** An image that is held as base64. Its data is missing after a reload if the tab's storage had no room for it. */
export function picture({ media_type, data, name = "Image" }) {
  if (!data) return element("span", "picture lost", "Image not kept");
  return Object.assign(element("img", "picture"), { src: `data:${media_type};base64,${data}`, alt: name });
}

/** Sets a node's text, and hides the node while it has none. The same text again leaves a selection alone. */
export function say(node, text) {
  if (node.textContent !== text) node.textContent = text;
  node.hidden = !text;
}

/**
 * Makes the children of `parent`, after the first `kept`, look like `wanted`.
 *
 * Nodes are changed in place, so that a selection, the focus and a press survive. Nodes with a `data-key` are
 * matched by it, and others by their order.
 */
export function morph(parent, wanted, kept = 0) {
  const keys = new Set(wanted.map((node) => node.dataset?.key));
  const present = [...parent.childNodes].slice(kept);
  const isGone = (node) => node.dataset?.key && !keys.has(node.dataset.key);
  const staying = present.filter((node) => !isGone(node));
  present.filter(isGone).forEach((node) => node.remove());
  let next = 0;
  for (const node of wanted) {
    const old = staying[next];
    if (!old || old.dataset?.key !== node.dataset?.key) {
      parent.insertBefore(node, old ?? null);
      continue;
    }
    next += 1;
    if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (!old.isEqualNode(node)) morphNode(old, node);
  }
  staying.slice(next).forEach((node) => node.remove());
}

function morphNode(old, node) {
  if (old instanceof Text) {
    if (node.data.startsWith(old.data)) old.appendData(node.data.slice(old.length));
    else old.data = node.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  morph(old, [...node.childNodes]);
}

const COPIED_FOR = 1500;

/** Copies the text, and says so on the button that was pressed. */
export async function copy(text, pressed) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    // A page that came over plain HTTP from another machine has only the older way.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill, { once: true });
    document.execCommand("copy");
  }
  pressed.textContent = "Copied";
  await pause(COPIED_FOR);
  pressed.textContent = "Copy";
}

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** As `JSON.parse`, but an integer that a double would round, such as an id in a call to approve, keeps its digits. */
export function parseJson(text) {
  const isRounded = (value) => Number.isInteger(value) && !Number.isSafeInteger(value);
  return JSON.parse(text, (key, value, context) => (context && isRounded(value) ? JSON.rawJSON(context.source) : value));
}

/** What a reload keeps, for this tab alone. Where storage is off or full, the page works without it. */
export const memory = {
  get(name, fallback) {
    try {
      return parseJson(sessionStorage.getItem(name)) ?? fallback;
    } catch {
      return fallback;
    }
  },
  /** Storage holds about 5 MB. When the value does not fit, it is kept without the data of its images. */
  set(name, value) {
    for (const replacer of [null, withoutImageData]) {
      try {
        return sessionStorage.setItem(name, JSON.stringify(value, replacer));
      } catch (error) {
        console.warn(`A reload will lose some of the ${name}.`, error);
      }
    }
  },
};

function withoutImageData(key, value) {
  return key === "data" && this.media_type ? undefined : value;
}

/** Calls `save` whenever the page may be about to go. Phones discard a hidden tab without further notice. */
export function beforeLeaving(save) {
  addEventListener("pagehide", save);
  document.addEventListener("visibilitychange", save);
}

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
