from ftrun.cli import main

raise SystemExit(main())
