// Sends forms and keeps pages up to date. All markup comes from the server, already escaped.

const POLL_INTERVAL_MS = 2000;
const language = document.documentElement.lang;
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
const csrfToken = (page) => page.querySelector("meta[name=csrf]")?.content;

// Times

const UNITS = { day: 86400, hour: 3600, minute: 60, second: 1 };
const clock = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
const formats = {
  clock: new Intl.DateTimeFormat(language, clock),
  date: new Intl.DateTimeFormat(language, { month: "short", day: "numeric", ...clock }),
  whole: new Intl.DateTimeFormat(language, { dateStyle: "medium", timeStyle: "long" }),
  relative: {
    format(moment) {
      const seconds = (moment - Date.now()) / 1000;
      const unit = Object.keys(UNITS).find((u) => Math.abs(seconds) >= 2 * UNITS[u]) ?? "second";
      return new Intl.RelativeTimeFormat(language).format(Math.round(seconds / UNITS[unit]), unit);
    },
  },
};

function localise(root, selector = "time") {
  for (const time of all(selector, root)) {
    const moment = new Date(time.dateTime);
    time.textContent = formats[time.dataset.style].format(moment);
    time.title = formats.whole.format(moment);
  }
}

// Forms

// Holds the body and idempotency key of each form that has been sent but has no verdict yet.
const pendingPosts = new WeakMap();

function showMessage(form, message, tone) {
  Object.assign(form.querySelector("output"), { textContent: message, className: tone });
}

function closeForm(form, message, tone) {
  form.classList.add("closed");
  form.querySelector("fieldset").disabled = true;
  showMessage(form, message, tone);
}

async function post(form, body) {
  // A form that is resent after a lost response keeps its idempotency key, so the server returns
  // the first verdict again.
  if (pendingPosts.get(form)?.body !== body) {
    pendingPosts.set(form, { body, id: crypto.getRandomValues(new Uint32Array(4)).join("-") });
  }
  const url = new URL(form.getAttribute("action"), location);
  url.searchParams.set("lang", language);
  const headers = {
    "Content-Type": "application/json",
    "Handrail-CSRF": csrfToken(document),
    "Idempotency-Key": pendingPosts.get(form).id,
  };
  try {
    const response = await fetch(url, { method: "POST", headers, body });
    const answer = await response.json();
    if (response.status < 500) pendingPosts.delete(form);
    return { ok: response.ok, message: answer.detail, ...answer };
  } catch {
    return { message: document.body.dataset.unreachable };
  }
}

document.addEventListener("submit", async (event) => {
  const { target: form, submitter } = event;
  if (form.method !== "post" || submitter?.formMethod === "dialog") return;
  event.preventDefault();
  if (form.matches(".sending, .closed")) return;
  const fields = Object.fromEntries(new FormData(form));
  form.classList.add("sending");
  showMessage(form, "", "");
  const answer = await post(form, JSON.stringify({ ...fields, action: submitter?.value ?? "" }));
  form.classList.remove("sending");
  if (answer.reload) return location.reload();
  if (answer.go) return location.assign(answer.go);
  (answer.done ? closeForm : showMessage)(form, answer.message, answer.ok ? "good" : "bad");
  for (const row of all("[data-confirm]", form)) {
    row.hidden = !answer.confirm;
    Object.assign(row.control, { checked: false, value: answer.confirm });
  }
  form.querySelector("output").focus();
  if (answer.done) form.closest("dialog")?.close();
});

document.addEventListener("click", (event) => {
  // Ignore the second half of a double click, which may hit a button that the first half revealed.
  if (event.detail > 1 && event.target.closest("form[method=post] button")) event.preventDefault();
  byId(event.target.dataset.opens)?.showModal();
});

// Live updates

// Patches only the nodes that differ, so that focus and selected text stay where they are.
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!old.cloneNode().isEqualNode(fresh.cloneNode())) return old.replaceWith(fresh);
  const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
  freshes.forEach((node, n) => (olds[n] ? morph(olds[n], node) : old.append(node)));
  olds.slice(freshes.length).forEach((node) => node.remove());
}

// Disables the forms of requests that have closed, and offers a link to new requests. A form is
// never moved, replaced or cleared, because somebody may be typing in it or about to click.
function updateRequests(fresh) {
  const shown = all("form.request");
  const open = all("form.request", fresh);
  const inbox = fresh.getElementById("inbox");
  for (const form of shown) {
    // An open request is missing from `fresh` if newer ones have pushed it to a later page.
    const isBeyondThePage = Number(form.dataset.created) <= Number(inbox?.dataset.oldest);
    // A form that still awaits its verdict stays enabled, so that it can be sent again.
    if (pendingPosts.has(form) || form.matches(".closed")) continue;
    if (fresh.getElementById(form.id) || isBeyondThePage) continue;
    closeForm(form, form.closest("[data-closed]").dataset.closed, "");
  }
  if (!inbox || open.every((form) => byId(form.id))) return;
  if (shown.length) byId("new-requests").hidden = false;
  else byId("inbox").replaceWith(inbox);
}

function updateTimeline(fresh) {
  const timeline = byId("timeline");
  const additions = fresh.getElementById("timeline");
  if (!timeline) return;
  timeline.append(...additions.children);
  timeline.dataset.length = additions.dataset.length;
}

// Loads a page as a document. It uses XMLHttpRequest, because the text from fetch would need
// DOMParser, which the content security policy forbids.
function load(url) {
  return new Promise((resolve) => {
    const request = Object.assign(new XMLHttpRequest(), { responseType: "document", timeout: 20000 });
    request.onloadend = () => resolve(request);
    request.open("GET", url);
    request.send();
  });
}

async function refresh() {
  const url = new URL(location);
  url.searchParams.set("live", "1");
  url.searchParams.set("lang", language);
  if (byId("timeline")) url.searchParams.set("from", byId("timeline").dataset.length);
  const { status, response: fresh } = await load(url);
  const { stale, signedOut } = document.body.dataset;
  const sessionChanged = status === 401 || (status === 200 && csrfToken(fresh) !== csrfToken(document));
  let warning = status === 200 ? "" : stale;
  if (sessionChanged) warning = signedOut;
  if (byId("connection").textContent !== warning) byId("connection").textContent = warning;
  if (warning) return;
  localise(fresh);
  localise(document, "form.request time");
  updateRequests(fresh);
  updateTimeline(fresh);
  for (const part of all("[data-live]")) morph(part, fresh.getElementById(part.id));
}

async function pollForUpdates() {
  while (document.querySelector("[data-live]") && !document.querySelector("[data-ended]")) {
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
    if (!document.hidden) await refresh();
  }
}

localise(document);
for (const zone of all("[name=zone]")) zone.value = formats.date.resolvedOptions().timeZone;
pollForUpdates();
