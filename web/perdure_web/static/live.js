// Fetches the page again and patches what has changed, which preserves open details, focus and scroll position.
"use strict";

function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) return old.replaceWith(fresh);
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.nodeValue = fresh.nodeValue);
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  let next = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    // An element with an id is matched by that id, and any other node by position.
    const byPosition = next?.id ? null : next;
    const same = child.id ? document.getElementById(child.id) : byPosition;
    if (!same || same.parentNode !== old) {
      old.insertBefore(child, next);
      continue;
    }
    if (same === next) next = next.nextSibling;
    else old.insertBefore(same, next);
    patch(same, child);
  }
  while (next) {
    const gone = next;
    next = next.nextSibling;
    gone.remove();
  }
}

async function refresh(live) {
  // Not location.href, which may hold a password that fetch refuses.
  const response = await fetch(location.origin + location.pathname + location.search);
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (getSelection().isCollapsed) patch(live, page.getElementById("live"));
}

async function keepRefreshing(live) {
  let took = 0;
  while (live?.dataset.every) {
    // A page that is slow to render is refreshed less often.
    await new Promise((wake) => setTimeout(wake, Math.max(live.dataset.every * 1000, took * 5)));
    if (document.hidden) continue;
    const began = performance.now();
    document.getElementById("stale").hidden = await refresh(live).then(() => true, () => false);
    took = Math.min(performance.now() - began, 6000);
  }
}

const step = document.querySelector(".node.Running, .node.Failed");
if (step) step.closest(".graph").scrollLeft = step.getBoundingClientRect().x - innerWidth / 2;
keepRefreshing(document.getElementById("live"));
