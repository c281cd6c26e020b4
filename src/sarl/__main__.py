from sarl.cli import main

raise SystemExit(main())
