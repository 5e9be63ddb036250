// Every page reads without this. It opens steps with no page load, follows an open run, copies commands,
// and gives a review its keys.
"use strict";

const POLL_MS = 2000;
const parsed = (html) => new DOMParser().parseFromString(html, "text/html");
const panel = () => document.getElementById("panel");
let latestRequest = 0;
let shownQuery = location.search;

function goTo(url) {
  history.pushState(null, "", url);
  shownQuery = location.search;
  keepStepInTabs();
}

async function fetched(url) {
  const response = await fetch(new URL(url, location.origin));
  if (!response.ok) throw new Error(response.statusText);
  return response.text();
}

function hasDraft() {
  return [...panel().querySelectorAll("textarea, input:not([type=hidden])")].some((field) => field.value);
}

// The links to the other views keep the step that is open.
function keepStepInTabs() {
  const step = new URLSearchParams(location.search).get("step");
  for (const link of document.querySelectorAll("#tabs a")) {
    const url = new URL(link.href);
    if (step) url.searchParams.set("step", step);
    else url.searchParams.delete("step");
    link.href = url;
  }
}

function selectedRow() {
  return panel() && !panel().hidden ? document.getElementById(panel().dataset.row) : null;
}

function markSelected() {
  document.querySelector(".selected")?.classList.remove("selected");
  selectedRow()?.classList.add("selected");
}

async function openStep(link) {
  const request = ++latestRequest;
  const html = await fetched(document.querySelector("[data-panel]").dataset.panel + link.search);
  if (request !== latestRequest) return;
  const rel = link.rel;
  panel().replaceWith(parsed(html).getElementById("panel"));
  goTo(link.href);
  markSelected();
  selectedRow()?.scrollIntoView({ block: "nearest" });
  ((rel && panel().querySelector(`[rel=${rel}]`)) || panel().querySelector("h2")).focus({ preventScroll: true });
  panel().querySelector(".picked")?.scrollIntoView({ block: "nearest" });
}

function closeStep() {
  const row = selectedRow();
  const url = new URL(location.href);
  for (const name of ["step", "value", "trace"]) url.searchParams.delete(name);
  goTo(url.pathname.replace(/\/events\/[^/]*$/, "") + url.search);
  panel().hidden = true;
  markSelected();
  row?.querySelector("a[data-step]")?.focus();
}

function isOnThisPage(link) {
  const view = (url) => new URLSearchParams(url.search).get("view") ?? "conversation";
  const isListed = document.getElementById(decodeURIComponent(link.hash.slice(1))) || !document.querySelector("#view .pager");
  return panel() && location.pathname.startsWith(link.pathname) && view(link) === view(location) && view(link) !== "diagnosis" && isListed;
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-step], a.close");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  if (link.matches(".close") && !document.querySelector("#view .pager")) {
    event.preventDefault();
    closeStep();
  } else if (link.matches("[data-step]") && isOnThisPage(link)) {
    event.preventDefault();
    openStep(link).catch(() => location.assign(link.href));
  }
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && panel() && !panel().hidden && !hasDraft()) panel().querySelector(".close").click();
});

// A score is checked before it is sent, so that nothing has to be typed again, and a double click sends it once.
document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  if (form.matches("[data-score]")) {
    const [name, value, comment] = ["name", "value", "comment"].map((field) => form.elements[field].value.trim());
    if (Boolean(name) !== Boolean(value) || !(name || comment)) {
      event.preventDefault();
      const field = form.elements[name ? "value" : "name"];
      field.setCustomValidity("Give a name and a value, or only a comment to leave a note.");
      field.reportValidity();
      form.addEventListener("input", () => field.setCustomValidity(""), { once: true });
      return;
    }
  }
  if (form.dataset.sent) event.preventDefault();
  form.dataset.sent = "yes";
});
addEventListener("pageshow", () => document.querySelectorAll("[data-sent]").forEach((form) => delete form.dataset.sent));

// The keys of a review.
document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.repeat || event.target.closest("input, textarea, select")) return;
  [...document.querySelectorAll("[data-key]")].find((each) => each.dataset.key === event.key)?.click();
});

// Going back within a page must show the step that its address names.
addEventListener("popstate", () => location.search !== shownQuery && location.reload());

// A row that has not changed stays as it is, with whatever its reader has unfolded.
const served = new Map();
function update(region, fresh) {
  const focused = document.activeElement;
  for (const row of fresh.querySelectorAll("li[id]")) {
    const html = row.outerHTML;
    const shown = document.getElementById(row.id);
    if (shown && served.get(row.id) === html) row.replaceWith(shown);
    served.set(row.id, html);
  }
  region.replaceWith(fresh);
  if (focused.isConnected) focused.focus({ preventScroll: true });
}

async function follow() {
  const { watch, progress } = document.getElementById("heading").dataset;
  if (!watch) return;
  try {
    if (!document.hidden && (await fetched(watch)) !== progress) {
      const page = parsed(await fetched(location.pathname + location.search));
      for (const region of document.querySelectorAll("[data-live]")) update(region, page.getElementById(region.id));
      const fresh = page.getElementById("panel");
      const hasChanged = fresh.dataset.row === panel().dataset.row && fresh.dataset.state !== panel().dataset.state;
      if (hasChanged && !panel().hidden && !hasDraft()) panel().replaceWith(fresh);
      markSelected();
    }
    document.getElementById("gone").hidden = true;
  } catch {
    document.getElementById("gone").hidden = false;
  } finally {
    setTimeout(follow, POLL_MS);
  }
}

if (document.querySelector("[data-watch]")) {
  for (const row of document.querySelectorAll("#view li[id]")) served.set(row.id, row.outerHTML);
  setTimeout(follow, POLL_MS);
}

for (const command of navigator.clipboard ? document.querySelectorAll(".command") : []) {
  const button = Object.assign(document.createElement("button"), { type: "button", textContent: "Copy" });
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(command.firstChild.textContent);
    button.textContent = "Copied";
  });
  command.append(button);
}

markSelected();
if (!document.querySelector(":target")) selectedRow()?.scrollIntoView({ block: "center" });
document.querySelector(":target")?.closest("details")?.setAttribute("open", "");
