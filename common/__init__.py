"""What the scripts share: GAE, running statistics, random features and logging. No algorithm lives here.

`harness` has the rest, which nobody opens a script to learn: flags, environments, the run folder and play.
"""
