"""The requests of the speculation benchmark: code to edit, texts to summarise, and open chat."""

_CODE = {
    "Rename the variable `total` to `amount_due`.": """\
def invoice_total(lines, tax_rate, discount=0):
    total = 0
    for line in lines:
        if line.quantity <= 0:
            raise ValueError(f"bad quantity on line {line.number}")
        total += line.quantity * line.unit_price
    if discount:
        total -= total * discount / 100
    tax = round(total * tax_rate, 2)
    return round(total + tax, 2)""",
    "Add type hints.": """\
def read_settings(path, defaults):
    settings = dict(defaults)
    with open(path, encoding="utf-8") as file:
        for line in file:
            line = line.strip()
            if not line or line.startswith("#"):
                continue
            name, _, value = line.partition("=")
            settings[name.strip()] = value.strip()
    return settings""",
    "Replace `var` with `const` or `let`.": """\
function groupByCity(customers) {
  var groups = {};
  for (var i = 0; i < customers.length; i++) {
    var city = customers[i].address.city;
    if (!groups[city]) {
      groups[city] = [];
    }
    groups[city].push(customers[i].name);
  }
  return groups;
}""",
    "Make `pop` return None when the stack is empty.": """\
class BoundedStack:
    def __init__(self, capacity):
        self.capacity = capacity
        self.items = []

    def push(self, item):
        if len(self.items) >= self.capacity:
            raise OverflowError("the stack is full")
        self.items.append(item)

    def pop(self):
        return self.items.pop()""",
}

_TEXTS = (
    """The town council voted on Tuesday to close Mill Street to cars from the first of May until the end of \
September. The trial follows two years of complaints from parents, who say that the pavement outside the \
primary school is too narrow. Shop owners on the street opposed the plan, because they fear that customers \
will drive to the retail park instead. In response, the council will make parking behind the library free \
for the first two hours. Delivery vans may still enter before ten in the morning. The council will count \
pedestrians and survey the shops every month, and will decide in November whether to make the closure \
permanent.""",
    """At 14:05 on Thursday the checkout service began to return errors to about a third of customers. The \
cause was a database migration that added an index to the orders table and locked the table while it ran. \
The on-call engineer was paged at 14:12, and cancelled the migration at 14:31. Error rates returned to \
normal within two minutes. No orders were lost, but about 900 customers had to pay a second time and will be \
refunded automatically. To prevent a repeat, the team will build all indexes concurrently, and will test \
every migration against a copy of the production database.""",
    """Honeybees tell each other where to find food by dancing. A forager that has found a good patch of \
flowers returns to the hive and runs in a straight line on the comb while shaking her body. The angle of the \
run shows the direction of the flowers relative to the sun, and the length of the run shows the distance. \
Other bees follow the dancer in the dark and sense her movements with their antennae. The richer the food, \
the more often she repeats the dance, so the colony sends most of its foragers to the best patches. Young \
bees that have never watched older dancers make more mistakes about distance.""",
    """Hi all, here is where we stand on the office move. The lease on the new building starts on 3 March, \
and the movers are booked for the weekend of 8 March. Please pack your desk into the labelled crates by \
Friday at noon, and take your laptop home with you. The network will not be ready until Tuesday, so everyone \
should work from home on Monday. There are only twenty parking spaces, which Priya will assign by lottery \
next week. Your old badge will not open the new doors, so collect a new one from reception on your first \
day. Thanks, Tom""",
)

PROMPTS = {
    "editing code": [
        f"```\n{code}\n```\n\n{change} Show all of the changed code." for change, code in _CODE.items()
    ],
    "summarising": [f"{text}\n\nSummarise this text in a few sentences." for text in _TEXTS],
    "open chat": [
        "Tell me a story about a lighthouse keeper who is afraid of the sea.",
        "I have a free weekend and very little money. What could I do?",
        "Why is the sky blue at noon and red at sunset?",
        "My neighbour plays the drums late at night. How should I bring it up?",
    ],
}
