"""What each kind of output folder says about itself, and how folders are claimed and replaced.

    card.json ──► secot.json ──► summary.json ──► the report
    DataCard      Checkpoint     Summary, ProbeSummary

Each of these records embeds one `Origin`, and hands it on whole. `origin.resolve` is the one rule
for what a command's own settings may change in it.
"""
