import sys

from paramtree._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
