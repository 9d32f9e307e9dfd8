"""Three refunds, each checked against the shop's ledger."""

from handrail.cli.demo.stage import Performance, Stage
from handrail.cli.render.screen import QUIET
from handrail.dev.python_server import python_server
from handrail_examples.refund import CASES, CONFIG

_EVIDENCE = {
    "refunded": "the shop's ledger shows one hold and one payment",
    "declined": "the shop's ledger shows the hold released, and no payment",
}


def play(stage: Stage) -> list[str]:
    screen, directory = stage.screen, stage.directory
    faults = []
    screen.heading("A refund workflow")
    screen.say("A rule pays what is safe to pay. A person reviews the rest.", QUIET)
    with (
        python_server(
            "handrail_examples.refund.backend", directory / "shop.db", logs=directory
        ) as url,
        stage.cast(CONFIG, "shop", {"SHOP_URL": url}, workers=1) as cast,
    ):
        for number, case in enumerate(CASES, 1):
            screen.say(f"\n{number}. {case.title}\n", "bold")
            performance = Performance(cast, "refund", case.input, omit=("write", "result"))
            view = performance.run(case.decision or "reject")
            decision = performance.decisions[-1][1] if performance.decisions else None
            fault = case.verify(url, view, decision)
            faults += stage.judge(fault, _EVIDENCE.get(view.outcome or "", ""))
    return faults
