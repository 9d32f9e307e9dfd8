"""Fakes the chat platforms on loopback. The fakes share no code with Handrail's channels.

A typical use:

    async with STAND_INS["wecom_app"]() as chat:
        config["channels"] = {"wecom": chat.settings()}
        chat.callback_url = f"{intervention_url}/v1/channels/wecom"
        card = await until(lambda: chat.card_for("alice.wang"))
        await chat.click(card, "alice.wang", "approve")
        await until(lambda: card.closed)
"""

from support.chat.dingtalk import DingTalk
from support.chat.feishu import Feishu
from support.chat.slack import Slack, SlackSocket
from support.chat.webhook import Bot
from support.chat.wecom import WeComApp, WeComRobot, WeComWebhook

STAND_INS = {
    "wecom_app": WeComApp,
    "wecom_robot": WeComRobot,
    "wecom_webhook": WeComWebhook,
    "slack": Slack,
    "slack_socket": SlackSocket,
    "feishu": Feishu,
    "dingtalk": DingTalk,
    "webhook": Bot,
}
