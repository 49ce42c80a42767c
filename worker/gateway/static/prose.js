// Draws a growing text as Markdown. Every tag and attribute comes from this file and the parser, never from the text.

import { button, colour, element, link, morph } from "./dom.js";
import { parseMarkdown } from "./markdown.js";

/** More text can still change the last block, and can join it to the one before, as the "2" of "2. Next" does. */
const OPEN_BLOCKS = 2;

export class Prose {
  node = element("div", "text");
  #source = "";
  /** Who wrote the source from which offset on, as {at, worker, isTakeover}. */
  #runs = [];
  /** The blocks that can no longer change, which are not read again. */
  #settled = { count: 0, end: 0 };
  #frame = 0;
  #unmarked = new Set();

  append(text, worker, isTakeover) {
    const at = this.#source.length;
    if (!at || this.#runs.at(-1).worker !== worker) this.#runs.push({ at, worker, isTakeover });
    this.#source += text;
    this.#frame ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    const { count, end } = this.#settled;
    const blocks = parseMarkdown(this.#source, end);
    this.#unmarked = new Set(this.#runs.filter((run) => run.isTakeover && !run.isSettled));
    const nodes = blocks.map((block, index) => {
      const built = this.#build(block);
      if (index < blocks.length - OPEN_BLOCKS) this.#settle(blocks[index + 1].from);
      return built;
    });
    morph(this.node, nodes, count);
  }

  #settle(end) {
    this.#settled = { count: this.#settled.count + 1, end };
    for (const run of this.#runs) run.isSettled ||= !this.#unmarked.has(run);
  }

  #build({ tag, children, href, isImage, language, start, align }) {
    const node = href ? link(href) : element(tag === "pre" ? "code" : tag, align);
    for (const child of children) {
      if (child.tag) node.append(this.#build(child));
      else this.#addLeaf(node, child);
    }
    if (/^(p|h\d|ul|ol|blockquote)$/.test(tag)) node.dir = "auto";
    if (isImage) node.className = "image-link";
    if (tag === "ol") node.start = start;
    if (tag === "code") return withFirstColour(node);
    if (tag === "table") return withFirstColour(scrollable("div", "table", node));
    if (tag !== "pre") return node;
    const bar = element("div", "bar", element("i", "", language), button("Copy", "copy-code"));
    return withFirstColour(element("div", "code", bar, scrollable("pre", "", node)));
  }

  /** Adds a leaf's text, in a span for each worker that wrote some of it. */
  #addLeaf(parent, { text, at }) {
    this.#runs.forEach((run, index) => {
      const end = this.#runs[index + 1]?.at ?? Infinity;
      const own = text.slice(Math.max(0, run.at - at), Math.max(0, end - at));
      if (!own) return;
      const title = `Worker ${run.worker}`;
      const isMarked = this.#unmarked.delete(run);
      if (isMarked || parent.lastChild?.tagName !== "SPAN" || parent.lastChild.title !== title) {
        parent.append(Object.assign(colour(element("span", isMarked ? "takeover" : "", ""), run.worker), { title }));
      }
      parent.lastChild.firstChild.appendData(own);
    });
  }
}

function withFirstColour(box) {
  Object.assign(box.dataset, box.querySelector("span")?.dataset);
  return box;
}

/** A box that scrolls sideways, which the keyboard can do too. */
function scrollable(tag, className, content) {
  return Object.assign(element(tag, className, content), { tabIndex: 0 });
}
