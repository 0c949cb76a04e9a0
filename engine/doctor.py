"""Check this machine, and a model if one is named, and say how to fix each problem."""

from functools import partial

from engine.settings import add_loading_flags, read_loading_flags
from engine.terminal.entry import Parser, run
from engine.terminal.status import Status


def main() -> int:
    parser = Parser("engine.doctor", __doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--self-test",
        "--self_test",
        action="store_true",
        help="test the kernels and hand-offs on this hardware, and measure its speed",
    )
    add_loading_flags(parser, "check it and plan for it, without loading it")
    flags = parser.parse_args()
    model, settings = read_loading_flags(flags, Status().note)

    from engine.diagnosis import report
    from engine.diagnosis.examination import examine

    findings = []
    with Status() as status:
        on_status = partial(status.progress, fraction=None)
        for finding in examine(model, settings, flags.self_test, on_status):
            status.clear()
            findings.append(finding)
            if not flags.json:
                print(finding.text(), flush=True)
    print(report.as_json(findings) if flags.json else f"\n{report.verdict(findings)}")
    return 0 if report.healthy(findings) else 1


if __name__ == "__main__":
    run(main)
