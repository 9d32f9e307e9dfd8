"""Times every feature through every interface, on small and large inputs.

Times in ms are CPU, of the services, the broker and the store together, unless a row says more.
"""

from features import browsing, extras, growth, interfaces, people, work
from harness.bench import command

CASES = (
    *(interfaces.entrances, interfaces.streams, interfaces.journals),
    *(work.tools, work.limits, work.workflows),
    *(people.interventions, people.cards),
    *(browsing.browsing, extras.tracing, extras.test_kit),
    *(growth.more_steps, growth.more_payload, growth.more_backlog, growth.more_tenants),
)

if __name__ == "__main__":
    command(__doc__, *CASES)()
