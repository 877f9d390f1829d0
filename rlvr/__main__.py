"""`python -m rlvr` is the `rlvr` command, for where the package is not installed."""

from rlvr.cli.main import main

raise SystemExit(main())
