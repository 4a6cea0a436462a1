"""The manual's task pages, followed in order: each output that they show is the real one."""

from support.manual import EXAMPLE, blocks, comparable, copy_the_example, play, simulated_gemini

TASKS = ["score.md", "improve.md", "cheaper.md", "ci.md", "embed.md"]


def follow(page, folder, warm):
    outputs = list(play(page, folder, warm))
    assert outputs, page
    for shown, real in outputs:
        assert comparable(real) == comparable(shown), page


def test_the_pages_go_as_they_say(tmp_path, provider, warm):
    provider.answer = simulated_gemini()
    copy_the_example(tmp_path)
    for page in TASKS:
        follow(page, tmp_path, warm)
    assert (tmp_path / "report.html").exists()
    assert (EXAMPLE / "cases.csv").read_text().startswith(blocks("score.md", "csv")[0])


def test_the_page_on_budgets_goes_as_it_says(tmp_path, redis_server, monkeypatch, warm):
    monkeypatch.setenv("ADK_RUNCTX_REDIS_URL", f"unix://{redis_server.socket}")
    copy_the_example(tmp_path)
    follow("budgets.md", tmp_path, warm)
