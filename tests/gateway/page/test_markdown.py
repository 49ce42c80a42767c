"""The page's Markdown, held against markdown-it, and against text that means harm."""

import random
import re

from markdown_it import MarkdownIt

from tests.gateway.page.browsing import MARKUP, ask, background, expect, finish, in_one_loop

pytestmark = in_one_loop

REFERENCE = MarkdownIt("commonmark", {"html": False, "breaks": True}).enable(["table", "strikethrough"])
BLOCKS = [
    "Plain text, with *emphasis*, **strength**, ***both***, _this_, __that__ and ~~a strike~~.",
    "**Bold with *emphasis* inside**, *emphasis with **bold** inside*, and **`code`**: snake_case_name.",
    "Two lines\nof one paragraph, 2 * 3 * 4, a lone ` tick, and \\*escaped\\* stars &amp; an entity.",
    "``code with ` in it``, `**not bold**`, `<b>` and List<String>, **unclosed",
    'A [link](https://a.test/x_(y)_z "title"), [**bold** link](https://a.test).',
    "<https://a.test>, [1] and a[i](j k).",
    "# One",
    "### Three **bold** ###",
    "Underlined\n===",
    "#hashtag",
    "***",
    "```python\ndef f():\n\n\treturn '**'  # <b>\n```",
    "````md\n```\ninner\n```\n````",
    "~~~\n- no list\n~~~",
    "Text right above\n```\ncode\n```\nand right below",
    "> A quote\ngoes on\n>\n> - with a list\n> > and a quote",
    "- One\n- Two\n  - Nested\n    - Deeper\n  - Back\n- Three\n\nAfter.",
    "1. **First**: a step\n\n   More of it.\n\n   ```sh\n   ls -l\n     indented\n   ```\n"
    "2. Second\n   - a\n   - b\n\nAfter.",
    "Steps:\n1. One\n2. Two\nwhich goes on\n\nAfter.",
    "7) Seven\n8) Eight\n\n* Star\n\nAfter.",
    "It was in\n1984. No list.",
    "| Name | Size |\n|:--|--:|\n| `a\\|b` | **1** |\n| | 2 |",
    "A table:\nx | y\n--- | :-:\n1 | 2",
    "Code:\n\n    indented\n    code",
    "数字**粗体**文字 and שלום *עולם* 🙂",
]
# Draws each text in pieces of the given size. Returns its HTML without our spans, bars and attributes.
DRAW = """async ([texts, size]) => {
    const { Prose } = await import("./static/prose.js");
    return texts.map((text) => {
        const prose = new Prose();
        for (let at = 0; at < text.length; at += size) {
            prose.append(text.slice(at, at + size), "w", false);
            prose.draw();
        }
        prose.node.querySelectorAll(".bar").forEach((bar) => bar.remove());
        return prose.node.innerHTML;
    });
}"""


def outline(html):
    """HTML without what two renderers may do differently."""
    html = re.sub(r"</?(span|div)\b[^>]*>", "", html)
    html = re.sub(
        r' (dir|title|target|rel|tabindex|class|style|data-colour)="[^"]*"| start="1"| /(?=>)', "", html
    )
    html = re.sub(r"(?<=>)\n(?!\n)|\n(?=<)", "", html).replace("&quot;", '"')
    # A tight list has no paragraphs.
    return re.sub(r"(?<=<li>)<p>|</p>(?=</li>|<ul>|<ol|<pre>)", "", html)


async def test_it_agrees_with_markdown_it_however_the_text_is_cut(visit):
    dice = random.Random(0)
    texts = [*BLOCKS, *("\n\n".join(dice.sample(BLOCKS, 4)) for _ in range(12))]
    texts.append("\n\n".join(BLOCKS).replace("\n", "\r\n"))
    page = await visit()
    for size in (10**6, 7, 1):
        for text, html in zip(texts, await page.evaluate(DRAW, [texts, size]), strict=True):
            assert outline(html) == outline(REFERENCE.render(text)), (size, text)


async def test_it_departs_from_commonmark_where_that_would_lose_what_the_model_means(visit):
    expected = {
        "17*23 and (2+3)*(4+5) and 2**8 or 3**2": "<p>17*23 and (2+3)*(4+5) and 2**8 or 3**2</p>",
        "42.": "<p>42.</p>",
        "1. a\n  - b\n2. c": "<ol><li>a<ul><li>b</li></ul></li><li>c</li></ol>",
        "(See https://a.test/a_b_c.)": '<p>(See <a href="https://a.test/a_b_c">https://a.test/a_b_c</a>.)</p>',
        "|a|\n|-|\n|b|c|": "<table><thead><tr><th>a</th></tr></thead>"
        "<tbody><tr><td>b|c</td></tr></tbody></table>",
        "|a|b|\n|-|-|\n|`x | y`|p<br>`<br>`|\n|`|`|": "<table><thead><tr><th>a</th><th>b</th></tr></thead>"
        "<tbody><tr><td><code>x | y</code></td><td>p<br><code>&lt;br&gt;</code></td></tr>"
        "<tr><td>`</td><td>`</td></tr></tbody></table>",
        "A <br> tag": "<p>A &lt;br&gt; tag</p>",
    }
    drawn = await (await visit()).evaluate(DRAW, [list(expected), 1])
    assert list(map(outline, drawn)) == list(expected.values())


async def test_text_becomes_no_markup_script_link_or_remote_image(rig, visit):
    harmful = [
        MARKUP,
        "<script>document.title = 1</script>",
        *(
            f"[a]({url})"
            for url in ("javascript:alert(1)", "JaVaScRiPt:x", "data:text/html,x", "//a.test", "/v1")
        ),
        "<javascript:alert(1)>",
        "![a](data:image/svg+xml,x)",
    ]
    page = await visit()
    rest = (
        '![pixel](https://a.test/?chat=secret) [b](https://a.test/"onclick="x)\n\n```"><img src=x>\ncode\n```'
    )
    await finish(page, await ask(page, rig), "\n\n".join([*harmful, rest]))
    await expect(page.locator(".text > p")).to_have_text([*harmful, "pixel b"])
    names = "nodes => nodes.flatMap(node => [node.localName, ...node.getAttributeNames()])"
    assert set(await page.locator(".text *").evaluate_all(names)) == {
        *("p", "span", "a", "div", "i", "button", "pre", "code"),
        *("dir", "title", "class", "href", "target", "rel", "type", "tabindex", "data-colour", "data-action"),
    }


async def test_a_call_shows_the_characters_that_would_hide_or_reorder_its_arguments(visit):
    show = """async (path) => {
        const step = new (await import("./static/steps.js")).Step();
        step.add({ type: "approval_request", call: { name: "run", arguments: { path } } });
        return step.node.firstChild.textContent;
    }"""
    shown = await (await visit()).evaluate(show, "é\u202etxt.sh\x9b\U000e0041")
    assert shown == r'run {"path":"é\u202etxt.sh\u009b\udb40\udc41"}'


async def test_runaway_text_is_drawn_without_a_deep_tree_or_a_hang(visit):
    units = [
        "> ",
        "- ",
        "*a ",
        "[",
        "[a](",
        "**a _b ",
        "` ``",
        "<https://",
        "|-",
        " ",
        "#",
        "1. ",
        "https://a(",
    ]
    texts = [f"{unit * 10_000}end" for unit in units] + [f"{'*a ' * 10_000}{'b* ' * 10_000}end"]
    for html in await (await visit()).evaluate(DRAW, [texts, 10**6]):
        assert "end" in html


async def test_code_is_a_block_with_its_workers_colours_and_can_be_copied_while_it_grows(rig, visit):
    page = await visit(permissions=["clipboard-read", "clipboard-write"])
    first = await ask(page, rig)
    await first.say("Run **this**:\n\n```python\nif a:\n    pri")
    await expect(page.locator(".code .bar i")).to_have_text("python")
    await page.locator("strong").first.select_text()
    await first.job.release()
    rig.worker.drain()
    second = await rig.claim(await rig.new_worker())
    await second.say("nt(1)\n")

    runs = page.locator(".code pre span")
    await expect(runs).to_have_text(["if a: pri", "nt(1)"])
    await expect(page.locator(".takeover")).to_have_text("nt(1)")
    assert await background(runs.first) != await background(runs.last)
    assert await page.evaluate("String(getSelection())") == "this"
    assert "monospace" in await runs.first.evaluate("node => getComputedStyle(node).fontFamily")

    async def copied_by(selector):
        await page.locator(selector).click()
        await expect(page.locator(selector)).to_have_text("Copied")
        return await page.evaluate("navigator.clipboard.readText()")

    assert await copied_by(".code button") == "if a:\n    print(1)"
    await finish(page, second, "```\n\nOne.\n\nTwo.\n\nThree.")
    await expect(page.locator(".takeover")).to_have_text("nt(1)")
    assert (await copied_by("[data-action=copy-answer]")).startswith("Run **this**:\n\n```python\n")
