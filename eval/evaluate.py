"""python eval/evaluate.py --model MODEL --out DIR"""

from secot.cli import main

if __name__ == "__main__":
    main("eval")
