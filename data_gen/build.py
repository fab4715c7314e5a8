"""python data_gen/build.py --task gridworld --out DIR"""

from secot.cli import main

if __name__ == "__main__":
    main("data")
