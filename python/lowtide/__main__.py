import sys

from lowtide._cli import main

sys.exit(main())
