/** The Chinese translations that several modules use, keyed by the English text. */
export const COMMON_TRANSLATIONS = {
  'Rule': '规则', 'Team': '团队', 'Key': '键', 'Topic': '主题', 'Field': '字段', 'Source': '数据源', 'Side': '对账方',
  'Stage': '阶段', 'Case': '差异单', 'Cases': '差异单', 'Open cases': '未结差异单', 'Receiver': '接收方', 'Gate': '网关',
  'Row': '行', 'Position': '日志位置', 'State': '状态', 'Time': '时间', 'Reason': '原因', 'Cause': '原因', 'By': '操作人',
  'Difference': '差额', 'At stake': '涉及金额', 'Watermark': '时钟', 'Trace': '追踪', 'Dead letters': '死信',
  'Breakers': '熔断器', 'Data quality': '数据质量', 'Pass rate': '通过率', 'Cancel': '取消', 'Save': '保存', 'All': '全部',
  'Period': '时间范围', 'Actions': '操作', 'Clear the filters': '清除筛选', 'open': '待处理', 'acknowledged': '已确认',
  'accepted': '已接受', 'resolved': '已恢复', 'armed': '正常', 'tripped': '已熔断', 'queued': '已排队',
  'silenced': '已静默', 'delivered': '已送达', 'skipped': '已跳过', 'failed': '失败', 'given up': '已放弃',
  'passed': '通过', 'marked': '已标记', 'quarantined': '已隔离', 'rejected': '已拒绝', 'stalled': '停滞',
  'paused': '已暂停', 'active': '生效中', 'over': '已结束', 'shadow': '影子运行', 'unknown': '未知',
  'Shadow cases': '影子差异单', '{n} in shadow': '{n} 个影子差异单', 'unverifiable': '无法核验',
  'Unverifiable keys': '无法核验的键', '{n} unverifiable': '{n} 个无法核验',
};
