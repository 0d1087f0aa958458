from mxfour.cli import main

raise SystemExit(main())
