// Reads emphasis, code and links within a block of Markdown, in one pass. No DOM.

/** How many marks may await their partner at once. This bounds both the time and the depth of the tree. */
const MAX_OPEN_MARKS = 32;

const ENTITIES = { "&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": '"', "&#39;": "'", "&nbsp;": "\u00a0" };
const PUNCTUATION = /[!-/:-@[-`{-~]/;
const SYNTAX = [
  String.raw`(?<escape>\\${PUNCTUATION.source})`,
  String.raw`(?<lineBreak>\n)`,
  "(?<ticks>`+)",
  String.raw`(?<emphasis>\*+|_+|~~+)`,
  String.raw`(?<openBracket>!?\[)`,
  String.raw`(?<closeBracket>\])`,
  String.raw`(?<autolink><(?:https?://|mailto:)[^\s<>]+>)`,
  String.raw`(?<bareLink>\bhttps?://(?:[^\s<>()[\]*"\x60\u3000-\u303f\uff00-\uffef]|\([^\s<>()]*\))+)`,
  `(?<entity>${Object.keys(ENTITIES).join("|")})`,
].join("|");
const DESTINATION = /\( *(?:<([^<>\n]*)>|((?:[^\s()]|\([^\s()]*\))+))(?: +"[^"\n]{0,512}")? *\)/y;
const SENTENCE_ENDS = ".,:;!?'_~";

/** The address, if it is one that is safe to link to. */
export function safeLink(address) {
  return /^(https?:\/\/|mailto:)/i.test(address) && URL.canParse(address) ? address : undefined;
}

/** The nodes and leaves of these lines, which are {text, at}. Each line ends in a break, as people expect of a chat. */
export function parseInline(lines) {
  return new InlineParser(lines).parse();
}

/** Each kind of syntax has a method of its name. It adds nodes and returns where it ended, or nothing for plain text. */
class InlineParser {
  #lines;
  #text;
  #nodes = [];
  /** The marks that may yet be closed, as {symbol, length, leaf, index}. Until then each is a leaf of plain text. */
  #open = [];
  /** The line being read, and where it begins in the joined text. */
  #line = 0;
  #lineStart = 0;

  constructor(lines) {
    this.#lines = lines;
    this.#text = lines.map(({ text }) => text).join("\n");
  }

  parse() {
    const syntax = new RegExp(SYNTAX, "g");
    let position = 0;
    for (let match = syntax.exec(this.#text); match; match = syntax.exec(this.#text)) {
      this.#addText(position, match.index);
      const kind = Object.keys(match.groups).find((name) => match.groups[name]);
      const end = this[kind](match[0], match.index, syntax.lastIndex);
      position = end ?? match.index;
      syntax.lastIndex = end ?? syntax.lastIndex;
    }
    this.#addText(position, this.#text.length);
    return this.#nodes;
  }

  escape(found, start, end) {
    this.#addText(start + 1, end);
    return end;
  }

  entity(found, start, end) {
    this.#nodes.push(this.#leaf(ENTITIES[found], start));
    return end;
  }

  lineBreak(found, start, end) {
    this.#nodes.push({ tag: "br", children: [] });
    return end;
  }

  ticks(found, start, end) {
    const runs = /`+/g;
    runs.lastIndex = end;
    let closing = runs.exec(this.#text);
    while (closing && closing[0] !== found) closing = runs.exec(this.#text);
    if (!closing) return;
    const code = this.#text.slice(end, closing.index).replaceAll("\n", " ");
    const isPadded = code.startsWith(" ") && code.endsWith(" ") && code.trim();
    const leaf = isPadded ? this.#leaf(code.slice(1, -1), end + 1) : this.#leaf(code, end);
    this.#nodes.push({ tag: "code", children: [leaf] });
    return runs.lastIndex;
  }

  emphasis(found, start, end) {
    const symbol = found[0];
    const { canOpen, canClose } = rolesOf(found, this.#text[start - 1] ?? " ", this.#text[end] ?? " ");
    // By this rule of CommonMark's, the ** in *a**b**c* opens and does not close.
    const fits = (mark) => !(canOpen && mark.length + found.length === 3);
    let left = found.length;
    while (canClose && left) {
      const place = this.#open.findLastIndex((mark) => mark.symbol === symbol && fits(mark));
      if (place < 0) break;
      const { leaf, index } = this.#open[place];
      const used = Math.min(left, leaf.text.length, 2);
      const tag = symbol === "~" ? "s" : ["em", "strong"][used - 1];
      this.#nodes.push({ tag, children: this.#nodes.splice(index + 1) });
      leaf.text = leaf.text.slice(used);
      left -= used;
      this.#open.length = leaf.text ? place + 1 : place;
    }
    if (left && canOpen) this.#addMark(symbol, found.slice(-left), end - left);
    else this.#addText(end - left, end);
    return end;
  }

  openBracket(found, start, end) {
    this.#addMark("[", found, start);
    return end;
  }

  /** An image becomes a link too. Loading it would tell its server whatever the model put into the address. */
  closeBracket(found, start, end) {
    const place = this.#open.findLastIndex((mark) => mark.symbol === "[");
    if (place < 0) return;
    DESTINATION.lastIndex = end;
    const [destination, bracketed, bare] = DESTINATION.exec(this.#text) ?? [];
    const href = destination && safeLink(bracketed ?? bare);
    if (!href) {
      this.#open.splice(place, 1);
      return;
    }
    const [{ leaf, index }] = this.#open.splice(place);
    const label = withoutLinks(this.#nodes.splice(index).slice(1));
    const children = label.length ? label : [this.#leaf(href, end)];
    this.#nodes.push({ tag: "a", href, isImage: leaf.text === "![", children });
    this.#open = this.#open.filter((mark) => mark.symbol !== "[");
    return end + destination.length;
  }

  autolink(found, start, end) {
    return this.#addLink(start + 1, end - 1) && end;
  }

  bareLink(found, start, end) {
    while (SENTENCE_ENDS.includes(this.#text[end - 1])) end -= 1;
    return this.#addLink(start, end);
  }

  #addLink(start, end) {
    const href = safeLink(this.#text.slice(start, end));
    if (!href) return;
    this.#nodes.push({ tag: "a", href, children: [this.#leaf(href, start)] });
    return end;
  }

  #addMark(symbol, text, start) {
    const leaf = this.#leaf(text, start);
    this.#open.push({ symbol, length: text.length, leaf, index: this.#nodes.length });
    this.#nodes.push(leaf);
    if (this.#open.length > MAX_OPEN_MARKS) this.#open.shift();
  }

  #addText(start, end) {
    if (start < end) this.#nodes.push(this.#leaf(this.#text.slice(start, end), start));
  }

  /** Leaves are made in order, so the line that holds `start` is never an earlier one. */
  #leaf(text, start) {
    while (start > this.#lineStart + this.#lines[this.#line].text.length) {
      this.#lineStart += this.#lines[this.#line].text.length + 1;
      this.#line += 1;
    }
    return { text, at: this.#lines[this.#line].at + start - this.#lineStart };
  }
}

/** Whether a run of marks can open and close emphasis, by the characters on either side of it. */
function rolesOf(run, before, after) {
  const isTooLong = run.length > (run[0] === "~" ? 2 : 3);
  if (isTooLong || isOperator(run, before, after)) return {};
  const isWord = (character) => !/\s/.test(character) && !PUNCTUATION.test(character);
  const touches = (inside, outside) => isWord(inside) || (!/\s/.test(inside) && !isWord(outside));
  const isLetter = (character) => run[0] === "_" && /[\p{L}\p{N}]/u.test(character);
  return {
    canOpen: touches(after, before) && !isLetter(before),
    canClose: touches(before, after) && !isLetter(after),
  };
}

/** CommonMark would drop the stars of "17*23 and 2*4", and so show other numbers than the model wrote. */
function isOperator(run, before, after) {
  if (run === "*") return /[a-z\d)]/i.test(before) && /[a-z\d(]/i.test(after);
  return run === "**" && /[a-z\d)]/i.test(before) && /\d/.test(after);
}

function withoutLinks(nodes) {
  return nodes.flatMap((node) => {
    if (node.tag === "a") return node.children;
    return node.children ? { ...node, children: withoutLinks(node.children) } : node;
  });
}
