"""Holds the fixed text of cards, in each language."""

from collections.abc import Mapping

from msgspec import Struct

from handrail.config.channels import Language


class Phrases(Struct, frozen=True):
    """Holds one language's headings, labels and messages."""

    headings: Mapping[str, str]  # Keyed by the kind of request.
    buttons: Mapping[str, str]  # Keyed by decision.
    closings: Mapping[str, str]  # Keyed by how a request ended.
    refusals: Mapping[str, str]  # Keyed by the reason for which a click was refused.
    # The label of `retry` on an unknown outcome's card, where it means "the write did not happen".
    not_happened_button: str
    closed_by: str
    recorded: str
    refused: str
    reminder: str
    truncated: str  # The note on a card whose content was truncated.
    open_link: str
    test: str  # The text of the card that `handrail check --send-test` sends.
    # WeCom allows at most five characters in each of these labels.
    deadline_label: str
    progress_label: str
    note_label: str
    link_label: str


PHRASES: Mapping[Language, Phrases] = {
    "en": Phrases(
        headings={
            "approval": "Approval",
            "question": "Question",
            "unknown_outcome": "Unknown outcome",
            "failure": "Failure",
        },
        buttons={
            "approve": "Approve",
            "reject": "Reject",
            "escalate": "Escalate",
            "happened": "Happened",
            "retry": "Retry",
        },
        closings={
            "approve": "Approved",
            "reject": "Rejected",
            "escalate": "Escalated",
            "happened": "Marked as done",
            "not_happened": "Marked as not done",
            "retry": "Retried",
            "answer": "Answered",
            "expired": "Expired",
            "withdrawn": "Withdrawn",
        },
        refusals={
            "not_entitled": "You may not decide this request.",
            "already_approved": "You have already approved.",
            "expired": "Too late: this has expired.",
            "no_open_request": "This is no longer open.",
            "finished": "This is no longer open.",
            "unknown_task": "This is no longer open.",
            "unknown_card": "This card is too old. Open its link.",
            "pending": "Received. The result will follow.",
            "unconfirmed": "Your click could not be confirmed. Please click again.",
        },
        not_happened_button="It did not",
        closed_by="{how} by {who}",
        recorded="Recorded: {decision}",
        refused="Not applied: {why}",
        reminder="Reminder",
        truncated="Not everything is shown",
        open_link="See all, or edit",
        test="A test, which decides nothing. If clicks arrive, the button answers: {answer}",
        deadline_label="Until",
        progress_label="Votes",
        note_label="Note",
        link_label="Page",
    ),
    "zh": Phrases(
        headings={
            "approval": "待审批",
            "question": "待回答",
            "unknown_outcome": "结果未知",
            "failure": "执行失败",
        },
        buttons={
            "approve": "批准",
            "reject": "拒绝",
            "escalate": "上报",
            "happened": "已发生",
            "retry": "重试",
        },
        closings={
            "approve": "已批准",
            "reject": "已拒绝",
            "escalate": "已上报",
            "happened": "已确认发生",
            "retry": "已重试",
            "answer": "已回答",
            "expired": "已过期",
            "not_happened": "已标记为未发生",
            "withdrawn": "已撤回",
        },
        refusals={
            "not_entitled": "你无权处理此请求。",
            "already_approved": "你已经批准过了。",
            "expired": "此请求已过期。",
            "no_open_request": "此请求已结束。",
            "finished": "此请求已结束。",
            "unknown_task": "此请求已结束。",
            "unknown_card": "此卡片已失效，请打开详情链接处理。",
            "pending": "已收到，稍后告知结果。",
            "unconfirmed": "未能确认你的操作，请再点一次。",
        },
        not_happened_button="未发生",
        closed_by="{who} {how}",
        recorded="已记录：{decision}",
        refused="未生效：{why}",
        reminder="提醒",
        truncated="内容未显示完整",
        open_link="查看全部或修改",
        test="这是一条测试，不会产生任何决定。若回调正常，点击按钮会提示：{answer}",
        deadline_label="截止",
        progress_label="已同意",
        note_label="注意",
        link_label="详情",
    ),
}
