// Reads the blocks of Markdown into a tree. No DOM.
//
// A node is {tag, children}, and a leaf is {text, at}, where `at` is the leaf's place in the source. That place is
// what lets the page colour a word by the worker that wrote it. The syntax is GitHub's, without HTML and
// reference links, and with the looser indentation that models use in lists.

import { parseInline } from "./markdown-inline.js";

/** Quotes and lists that are nested deeper than this stay text. */
const MAX_DEPTH = 16;
const TAB_COLUMNS = 4;

const FENCE = /^\s*(`{3,}(?=[^`]*$)|~{3,})(.*)/;
const HEADING = /^\s*(#{1,6})[ \t]/;
const UNDERLINE = /^ {0,3}(={3,}|-{3,})\s*$/;
const RULE = /^\s*([-*_])(?:\s*\1){2,}\s*$/;
const QUOTE = /^\s*> ?/;
const ITEM = /^\s*(?:([-*+])|(\d{1,9})([.)]))(?:[ \t]{1,4}|$)/;
const DELIMITER_CELL = /^:?-+:?$/;
const PIPE = /(?<!\\)\|/;
const BREAK_TAG = /(<br ?\/?>)/i;

/** The blocks of the source from the offset `from` on. Each has the offset of its first line as `from`. */
export function parseMarkdown(source, from = 0) {
  const lines = [];
  let at = from;
  for (const text of source.slice(from).split("\n")) {
    lines.push({ text: text.replace(/\r$/, ""), at });
    at += text.length + 1;
  }
  return parseBlocks(lines, 0);
}

function parseBlocks(lines, depth) {
  const readers = depth < MAX_DEPTH ? [indentedCode, fencedCode, heading, rule, quote, list, table] : [];
  const blocks = [];
  let start = 0;
  while (start < lines.length) {
    if (isBlank(lines[start])) {
      start += 1;
      continue;
    }
    // A reader returns its block and the index of the line after it, or nothing if the block is not of its kind.
    let found;
    for (const read of [...readers, paragraph]) found ??= read(lines, start, depth);
    blocks.push({ ...found.block, from: lines[start].at });
    start = found.end;
  }
  return blocks;
}

function indentedCode(lines, start, depth) {
  const isCode = (line) => isBlank(line) || indentOf(line) >= TAB_COLUMNS;
  if (depth > 0 || !isCode(lines[start]) || FENCE.test(lines[start].text)) return;
  const end = endOfRun(lines, start, isCode);
  return { block: code(lines.slice(start, end), TAB_COLUMNS, ""), end };
}

function fencedCode(lines, start) {
  const [, fence, info] = FENCE.exec(lines[start].text) ?? [];
  if (!fence) return;
  const indent = indentOf(lines[start]);
  const closes = (line) =>
    indentOf(line) < indent + TAB_COLUMNS && line.text.trim().startsWith(fence) && /^(`+|~+)$/.test(line.text.trim());
  const last = endOfRun(lines, start + 1, (line) => !closes(line));
  return { block: code(lines.slice(start + 1, last), indent, info.trim().split(/\s/)[0]), end: last + 1 };
}

function code(lines, indent, language) {
  const kept = lines.slice(0, lines.findLastIndex((line) => !isBlank(line)) + 1).map((line) => dedent(line, indent));
  const children = kept.map(({ text, at }, index) => ({ text: index < kept.length - 1 ? `${text}\n` : text, at }));
  return { tag: "pre", language, children };
}

function heading(lines, start) {
  const [opening, hashes] = HEADING.exec(lines[start].text) ?? [];
  if (!opening) return;
  const { text, at } = skip(lines[start], opening.length);
  const title = { text: text.trimEnd().replace(/ #+$/, ""), at };
  return { block: { tag: `h${hashes.length}`, children: inline([title]) }, end: start + 1 };
}

function rule(lines, start) {
  if (RULE.test(lines[start].text)) return { block: { tag: "hr", children: [] }, end: start + 1 };
}

function quote(lines, start, depth) {
  if (!QUOTE.test(lines[start].text)) return;
  const end = endOfRun(lines, start, (line, index) => QUOTE.test(line.text) || goesOn(lines, index));
  const inner = lines.slice(start, end).map((line) => skip(line, QUOTE.exec(line.text)?.[0].length ?? 0));
  return { block: { tag: "blockquote", children: parseBlocks(inner, depth + 1) }, end };
}

function list(lines, start, depth) {
  const first = markerOf(lines[start]);
  // An answer of just "42." is no list.
  if (!first?.hasText) return;
  const items = [];
  let end = start;
  while (end < lines.length) {
    const marker = markerOf(lines[end]);
    if (marker?.kind !== first.kind) break;
    const isInside = (line) => indentOf(line) >= indentOf(lines[end]) + 2;
    const belongs = (line, index) => isBlank(line) || isInside(line) || (!markerOf(line) && goesOn(lines, index));
    const next = endOfRun(lines, end + 1, belongs);
    const rest = lines.slice(end + 1, next).map((line) => dedent(line, marker.width));
    items.push({ tag: "li", children: parseBlocks([skip(lines[end], marker.length), ...rest], depth + 1) });
    end = next;
  }
  return { block: { tag: first.number === undefined ? "ul" : "ol", start: first.number, children: items }, end };
}

/** The marker with which a line begins an item of a list, if it does. */
function markerOf(line) {
  const [opening, bullet, digits, delimiter] = ITEM.exec(line.text) ?? [];
  if (!opening || RULE.test(line.text)) return;
  return {
    kind: bullet ?? delimiter,
    number: digits && Number(digits),
    length: opening.length,
    width: indentOf(line) + opening.trimStart().length,
    hasText: !isBlank(skip(line, opening.length)),
  };
}

function table(lines, start) {
  const aligns = alignsBelow(lines, start);
  if (!aligns) return;
  const end = endOfRun(lines, start + 2, (line) => line.text.includes("|") && !FENCE.test(line.text));
  const row = (line, tag) => ({
    tag: "tr",
    children: cellsOf(line, aligns.length).map(({ text, at }, column) => ({
      tag,
      align: aligns[column],
      children: withBreaks(inline([{ text: text.replaceAll("\\|", "|"), at }])),
    })),
  });
  const head = { tag: "thead", children: [row(lines[start], "th")] };
  const body = { tag: "tbody", children: lines.slice(start + 2, end).map((line) => row(line, "td")) };
  return { block: { tag: "table", children: body.children.length ? [head, body] : [head] }, end };
}

/** How each column is aligned, if this line is the head of a table. */
function alignsBelow(lines, index) {
  if (!lines[index].text.includes("|") || !lines[index + 1]?.text.includes("|")) return;
  const cells = cellsOf(lines[index + 1]).map(({ text }) => text.trim());
  if (!cells.every((cell) => DELIMITER_CELL.test(cell)) || cells.length !== cellsOf(lines[index]).length) return;
  return cells.map((cell) => (cell.endsWith(":") ? (cell.startsWith(":") ? "center" : "right") : ""));
}

/** A row's cells. If it has more than `most`, pipes in code part none, and any still left over stay in the last. */
function cellsOf(line, most = Infinity) {
  const row = skip(trim(line), line.text.trimStart().startsWith("|") ? 1 : 0);
  const text = row.text.replace(/(?<!\\)\|$/, "");
  let parts = text.split(PIPE);
  if (parts.length > most) parts = text.replace(/`[^`]+`/g, (code) => " ".repeat(code.length)).split(PIPE);
  if (parts.length > most) parts.push(parts.splice(most - 1).join("|"));
  let start = 0;
  return parts.map(({ length }) => {
    const cell = { text: text.slice(start, start + length), at: row.at + start };
    start += length + 1;
    return cell;
  });
}

/** A cell has no other way to begin a line than <br>, so models write that. */
function withBreaks(nodes) {
  return nodes.flatMap((node) => {
    if (node.tag) return node.tag === "code" ? node : { ...node, children: withBreaks(node.children) };
    let at = node.at;
    return node.text.split(BREAK_TAG).map((text, index) => {
      const part = index % 2 ? { tag: "br", children: [] } : { text, at };
      at += text.length;
      return part;
    });
  });
}

function paragraph(lines, start) {
  const end = endOfRun(lines, start + 1, (line, index) => !UNDERLINE.test(line.text) && goesOn(lines, index));
  const children = inline(lines.slice(start, end));
  const [, underline] = UNDERLINE.exec(lines[end]?.text ?? "") ?? [];
  if (underline) return { block: { tag: underline.startsWith("=") ? "h1" : "h2", children }, end: end + 1 };
  return { block: { tag: "p", children }, end };
}

/** Whether this line adds to a paragraph on the line before it. */
function goesOn(lines, index) {
  const [before, line] = [lines[index - 1], lines[index]];
  if (isBlank(line) || isBlank(before) || FENCE.test(before.text)) return false;
  const marker = markerOf(line);
  if (marker?.hasText && (marker.number ?? 1) === 1) return false;
  return ![FENCE, HEADING, RULE, QUOTE].some((opening) => opening.test(line.text)) && !alignsBelow(lines, index);
}

function inline(lines) {
  return parseInline(lines.map(trim));
}

/** The index of the first line from `start` on that fails the test. */
function endOfRun(lines, start, test) {
  let end = start;
  while (end < lines.length && test(lines[end], end)) end += 1;
  return end;
}

function isBlank({ text }) {
  return !text.trim();
}

function skip({ text, at }, count) {
  return { text: text.slice(count), at: at + count };
}

function trim({ text, at }) {
  return { text: text.trim(), at: at + text.length - text.trimStart().length };
}

function indentOf(line) {
  return measureIndent(line, Infinity).columns;
}

function dedent(line, columns) {
  return skip(line, measureIndent(line, columns).length);
}

/** The width and the length of a line's leading white space, up to `most` columns. */
function measureIndent({ text }, most) {
  let [columns, length] = [0, 0];
  while (columns < most && (text[length] === " " || text[length] === "\t")) {
    columns += text[length] === " " ? 1 : TAB_COLUMNS - (columns % TAB_COLUMNS);
    length += 1;
  }
  return { columns, length };
}
