"""accelerate launch training/sft.py --config FILE"""

from secot.cli import main

if __name__ == "__main__":
    main("sft")
