"""Write report.html for a run or a sweep, finished or still going."""

import sys

from forktune.engine.commands import parsing
from forktune.engine.store.folder import RunFolder


def main(arguments: parsing.Arguments = None) -> None:
    parser = parsing.parser("report", __doc__)
    parser.add_argument("run", help="a run's or a sweep's folder")
    folder = RunFolder(parser.parse_args(arguments).run)
    if folder.read("sweep.json"):
        from forktune.engine.reports.sweep import write_sweep_report

        print(write_sweep_report(folder))
    else:
        from forktune.engine.reports.page import write_run_report

        print(write_run_report(folder, folder.summary))


if __name__ == "__main__":
    sys.exit(parsing.exit_status(main))
