"""Made-up businesses in which any policy's value is known exactly, and the logs that they write."""

from problems.bidding import Bidding
from problems.debt_collection import DebtCollection
from problems.pricing import Pricing
from problems.pumps import Pumps
from problems.subscribers import Subscribers

PROBLEMS = {
    problem.name: problem for problem in (DebtCollection(), Pumps(), Subscribers(), Pricing(), Bidding())
}
