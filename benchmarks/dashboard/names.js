// asv writes a commit as its hash, in tables, tooltips and legends. This names the releases there.
new MutationObserver(() => {
    const index = $.asv?.main_json;
    if (!index?.tags) return;
    const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        const text = texts.currentNode;
        for (const [name, revision] of Object.entries(index.tags)) {
            const hash = $.asv.get_commit_hash(revision);
            if (name !== "HEAD" && text.data.includes(hash)) {
                text.data = text.data.replaceAll(hash, name);
            }
        }
    }
}).observe(document.documentElement, { childList: true, subtree: true });
