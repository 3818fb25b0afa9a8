"""Agents and workflows: a thin layer that composes a stack's calls and runs."""

from resilience.agents.agent import Agent
from resilience.agents.errors import (
    InputError,
    OutputError,
    SkipStep,
    StepFailedError,
    UnknownRouteError,
)
from resilience.agents.results import DryRun, Result
from resilience.agents.workflows.base import Workflow
from resilience.agents.workflows.parallel import parallel
from resilience.agents.workflows.pipeline import pipeline
from resilience.agents.workflows.plan import PlanEvent, plan
from resilience.agents.workflows.results import PlanState, StepResult, ToolRun, WorkflowResult
from resilience.agents.workflows.router import router
from resilience.agents.workflows.steps import Step
from resilience.agents.workflows.tools import tool

__all__ = [
    "Agent",
    "DryRun",
    "InputError",
    "OutputError",
    "PlanEvent",
    "PlanState",
    "Result",
    "SkipStep",
    "Step",
    "StepFailedError",
    "StepResult",
    "ToolRun",
    "UnknownRouteError",
    "Workflow",
    "WorkflowResult",
    "parallel",
    "pipeline",
    "plan",
    "router",
    "tool",
]
