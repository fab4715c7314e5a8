"""accelerate launch training/grpo.py --config FILE"""

from secot.cli import main

if __name__ == "__main__":
    main("grpo")
