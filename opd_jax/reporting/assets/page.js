// Colours the responses. A model's text enters the page only through textContent.
"use strict";

const BLUE = "105, 174, 222";
const ORANGE = "242, 153, 77";
// A gap of this many nats gets the full colour.
const FULL_GAP = 4;

const tip = document.getElementById("tip");
const colouring = document.getElementById("colouring");
const tokenOf = new WeakMap();
let current = null;

function colour(token, by) {
  if (by !== "gap") {
    return token[by] === null ? "" : `rgba(${BLUE}, ${Math.exp(token[by])})`;
  }
  if (token.student === null || token.teacher === null) return "";
  const gap = token.student - token.teacher;
  return `rgba(${gap > 0 ? ORANGE : BLUE}, ${Math.min(Math.abs(gap) / FULL_GAP, 1) ** 0.7})`;
}

function paint(box) {
  const by = box.dataset.colouring || colouring.value;
  for (const span of box.querySelectorAll("span:not(.masked)")) {
    span.style.backgroundColor = colour(tokenOf.get(span), by);
  }
}

function recolour() {
  document.getElementById("gap-scale").hidden = colouring.value !== "gap";
  document.getElementById("probability-scale").hidden = colouring.value === "gap";
  document.querySelectorAll(".tokens").forEach(paint);
}

// The pieces are those of responses.pieces.
function build(box) {
  const data = box.querySelector("script");
  if (!data) return;
  const content = document.createDocumentFragment();
  let position = Number(box.dataset.start);
  for (const piece of JSON.parse(data.textContent)) {
    if (typeof piece === "number") {
      const note = content.appendChild(document.createElement("em"));
      note.textContent = `${piece.toLocaleString("en")} tokens left out`;
      position += piece;
      continue;
    }
    const isJoined = typeof piece === "string";
    const [text, student, teacher, mask] = isJoined ? [piece, null, null] : piece;
    let span = content.lastChild;
    if (!isJoined || !tokenOf.has(span)) {
      span = content.appendChild(document.createElement("span"));
      tokenOf.set(span, { text: "", count: 0, position, student, teacher, masked: mask === 0 });
      if (mask === 0) span.className = "masked";
    }
    const token = tokenOf.get(span);
    token.text += text;
    token.count += 1;
    span.textContent = token.text.replaceAll("\n", "↵\n");
    position += 1;
  }
  box.replaceChildren(content);
  paint(box);
}

function probability(logprob) {
  if (logprob === null) return "not scored";
  const p = Math.exp(logprob);
  return `${p >= 0.001 ? p.toFixed(3) : p.toExponential(1)}  (log ${logprob.toFixed(2)})`;
}

function describe(token) {
  const text = token.text ? JSON.stringify(token.text.slice(0, 200)) : "part of a character";
  const lines = [
    `${text} at position ${token.position}`,
    `student  ${probability(token.student)}`,
    `teacher  ${probability(token.teacher)}`,
  ];
  if (token.student !== null && token.teacher !== null) {
    const gap = token.student - token.teacher;
    lines.push(`gap      ${gap > 0 ? "+" : ""}${gap.toFixed(2)}`);
  }
  if (token.count > 1) lines.push(`${token.count} tokens, scored as one span`);
  lines.push(token.masked ? "masked: no loss" : "not masked");
  return lines.join("\n");
}

function place() {
  if (!current) return;
  const [token] = current.getClientRects();
  const box = current.parentNode.getBoundingClientRect();
  tip.hidden = !token || token.bottom < Math.max(box.top, 0) || token.top > Math.min(box.bottom, innerHeight);
  if (tip.hidden) return;
  const { width, height } = tip.getBoundingClientRect();
  const room = document.documentElement.clientWidth - width - 8;
  tip.style.left = `${Math.max(8, Math.min(token.left, room))}px`;
  tip.style.top = `${token.top > height + 16 ? token.top - height - 8 : token.bottom + 8}px`;
}

function select(span) {
  current?.classList.remove("current");
  current = tokenOf.has(span) ? span : null;
  tip.hidden = !current;
  if (!current) return;
  current.classList.add("current");
  tip.textContent = describe(tokenOf.get(current));
  place();
}

function onKey(event) {
  if (event.key === "Escape") return select(null);
  const spans = [...event.currentTarget.querySelectorAll("span")];
  const at = spans.indexOf(current);
  const next = { ArrowRight: at + 1, ArrowLeft: at - 1, Home: 0, End: spans.length - 1 }[event.key];
  if (next === undefined || event.altKey || event.metaKey) return;
  event.preventDefault();
  const span = spans[Math.max(0, Math.min(next, spans.length - 1))];
  span.scrollIntoView({ block: "nearest" });
  select(span);
}

for (const box of document.querySelectorAll(".tokens")) {
  // A response of 16,000 tokens is built only once it is opened.
  const fold = box.closest("details");
  if (!fold || fold.open) build(box);
  fold?.addEventListener("toggle", () => (fold.open ? build(box) : place()));
  box.addEventListener("keydown", onKey);
  box.addEventListener("focus", () => {
    if (box.matches(":focus-visible") && !box.contains(current)) select(box.querySelector("span"));
  });
  box.addEventListener("blur", () => box.contains(current) && select(null));
}
for (const kind of ["pointermove", "pointerdown"]) {
  document.addEventListener(kind, (event) => event.target !== current && select(event.target));
}
document.addEventListener("scroll", place, true);
colouring?.addEventListener("change", recolour);
// The browser may have kept the choice over a reload.
if (colouring) addEventListener("pageshow", recolour);
