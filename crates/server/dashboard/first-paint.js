// Not a module, so that it runs before anything is drawn in the wrong theme.
document.documentElement.dataset.theme = localStorage.getItem("slipway.theme") ?? "";
