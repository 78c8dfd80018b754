import sys

from seqweave.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
