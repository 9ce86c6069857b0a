from videolifter.cli import main

raise SystemExit(main())
