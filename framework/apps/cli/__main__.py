import sys

from framework.apps.cli import main

sys.exit(main())
